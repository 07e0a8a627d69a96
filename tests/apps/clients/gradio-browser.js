// An upload carries no session hash, and the event that follows it must reach the pod that has the file.
import { openUploader } from "../browser.js";

export const open = (url) => openUploader(url, { tabCount: 1, errorSelector: ".toast-body.error" });
