// A busy user: from login to logout, it keeps loading pages, two at a time, with one cookie jar.
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

// More than the number of ids that drainkeeper keeps for one session.
const BURST = 80;

export async function open(url) {
  const jar = new Map();
  async function visit(method, path) {
    const cookie = [...jar].map((pair) => pair.join("=")).join("; ");
    const response = await fetch(new URL(path, url), { method, headers: { cookie } });
    for (const field of response.headers.getSetCookie()) jar.set(...field.match(/^(.*?)=([^;]*)/).slice(1));
    const text = await response.text();
    assert.equal(response.status, 200);
    return text;
  }

  const pod = await visit("POST", "login");
  async function loadTwoPages() {
    const before = jar.get("session");
    assert.deepEqual(await Promise.all([visit("GET", "page"), visit("GET", "page")]), [pod, pod]);
    assert.notEqual(jar.get("session"), before, "Flask did not sign the cookie anew");
  }

  let browsing = true;
  let failure;
  const background = (async () => {
    while (browsing) await loadTwoPages().then(() => sleep(500));
  })().catch((error) => (failure = error));

  return {
    pod,
    async use() {
      for (let pages = 0; pages < BURST; pages += 2) await loadTwoPages();
      assert.ifError(failure);
    },
    async close() {
      browsing = false;
      await background;
      assert.ifError(failure);
      assert.equal(await visit("POST", "logout"), pod);
    },
  };
}
