"""Shows the pod's name and the files that this tab has uploaded, which only this process has."""

import os

import streamlit as st

files = st.file_uploader("Files", accept_multiple_files=True)
st.text(f"{os.environ['POD']} has [{' '.join(file.read().decode() for file in files)}]")
