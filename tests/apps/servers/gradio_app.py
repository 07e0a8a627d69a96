"""Collects a session's words in this process's memory. A word is typed, or uploaded to this pod's own directory."""

import os
from pathlib import Path

import gradio as gr


def describe(words: list[str]) -> str:
    return f"{os.environ['POD']} has [{' '.join(words)}]"


def add_word(word: str, words: list[str]) -> tuple[str, list[str]]:
    words = [*words, word]
    return describe(words), words


def add_file(path: str, words: list[str]) -> tuple[str, list[str]]:
    return add_word(Path(path).read_text(), words)


with gr.Blocks() as app:
    state = gr.State([])
    typed, upload, shown = gr.Textbox(), gr.UploadButton(), gr.Markdown()
    app.load(describe, state, shown)
    typed.submit(add_word, [typed, state], [shown, state])
    upload.upload(add_file, [upload, state], [shown, state])

app.launch()
