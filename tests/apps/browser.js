// Chromium for the clients that need a real browser. It reaches no host but the one under test.
import assert from "node:assert/strict";
import { mkdtemp, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { By, until } from "selenium-webdriver";
import { Driver, Options, ServiceBuilder } from "selenium-webdriver/chrome.js";

const PAGE_TIMEOUT_MS = 90_000;
const FLAGS = [
  "--headless",
  "--disable-gpu",
  "--disable-quic",
  "--disable-dev-shm-usage",
  "--no-first-run",
  "--no-proxy-server",
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-sync",
  // Chromium does not start as root with its sandbox on.
  ...(process.getuid?.() === 0 ? ["--no-sandbox"] : []),
];

export function offlineOptions(allowedHost) {
  const exception = allowedHost ? `, EXCLUDE ${allowedHost}` : "";
  return new Options().addArguments(...FLAGS, `--host-resolver-rules=MAP * ~NOTFOUND${exception}`);
}

// A session for driver.js: one browser with `tabCount` tabs, in each of which `use` uploads a file.
//
// The page must have a file input, and show "POD has [WORDS]" with the contents of the tab's uploads.
// `errorSelector` finds the element in which the application reports a failure.
export async function openUploader(url, { tabCount, errorSelector }) {
  // Naming the program keeps Selenium from looking for one on the network.
  const driver = Driver.createSession(offlineOptions(new URL(url).hostname), new ServiceBuilder("chromedriver").build());

  // Waits until the page shows these words, and returns the pod that it names.
  const podShowing = (words) =>
    driver.wait(async () => {
      const [error] = await driver.findElements(By.css(errorSelector));
      if (error) throw new Error(`the page reports: ${await error.getAttribute("textContent")}`);
      const text = await driver.executeScript("return document.body.innerText");
      const [, pod, shown] = text.match(/(chat-\d+) has \[(.*)\]/) ?? [];
      return shown === words.join(" ") && pod;
    }, PAGE_TIMEOUT_MS);

  async function upload(tab) {
    const word = `upload${tab.words.length}`;
    const path = join(await mkdtemp(join(tmpdir(), "upload-")), `${word}.txt`);
    await writeFile(path, word);
    await driver.switchTo().window(tab.handle);
    await driver.wait(until.elementLocated(By.css("input[type=file]")), PAGE_TIMEOUT_MS).sendKeys(path);
    tab.words.push(word);
    assert.equal(await podShowing(tab.words), tab.pod);
  }

  const tabs = [];
  while (tabs.length < tabCount) {
    if (tabs.length) await driver.switchTo().newWindow("tab");
    await driver.get(url);
    tabs.push({ handle: await driver.getWindowHandle(), pod: await podShowing([]), words: [] });
  }
  return {
    pod: tabs[0].pod,
    async use() {
      for (const tab of tabs) await upload(tab);
    },
    close: () => driver.quit(),
  };
}
