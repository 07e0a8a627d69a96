// Each tab has a WebSocket to one pod, and an upload is a separate request that only that pod accepts.
import { openUploader } from "../browser.js";

export const open = (url) => openUploader(url, { tabCount: 2, errorSelector: "[data-testid=stFileChip][aria-invalid=true]" });
