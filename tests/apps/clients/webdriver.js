// Selenium's client. Each session is a Chromium that stays off the network.
import assert from "node:assert/strict";
import { Builder } from "selenium-webdriver";
import { offlineOptions } from "../browser.js";

export async function open(url) {
  const builder = new Builder().disableEnvironmentOverrides().usingServer(url).forBrowser("chrome");
  const driver = await builder.setChromeOptions(offlineOptions()).build();
  // Each chromedriver keeps its profiles in a directory that is named after its pod.
  const [pod] = (await driver.getCapabilities()).get("chrome").userDataDir.match(/chat-\d+/);
  return {
    pod,
    async use() {
      await driver.get("data:text/html,<title>alive</title>");
      // Neither a 404 nor a DELETE below the session ends it.
      await assert.rejects(driver.findElement({ id: "missing" }), { name: "NoSuchElementError" });
      await driver.actions().clear();
      assert.equal(await driver.getTitle(), "alive");
    },
    close: () => driver.quit(),
  };
}
