// Gradio's callers that keep no cookie: its JavaScript client under Node.js, and the two requests of its curl API.
import assert from "node:assert/strict";
import { Client } from "@gradio/client";

// Node.js forgets to abort a request whose Request object has been collected, so this keeps them all.
const requests = [];
const nodesFetch = globalThis.fetch;
globalThis.fetch = (request, options) => {
  requests.push(request);
  return nodesFetch(request, options);
};

async function callLikeCurl(url) {
  const endpoint = new URL("gradio_api/call/add_word", url);
  const body = JSON.stringify({ data: ["curl"] });
  const queued = await fetch(endpoint, { method: "POST", headers: { "content-type": "application/json" }, body });
  const result = await fetch(`${endpoint}/${(await queued.json()).event_id}`);
  assert.match(await result.text(), /has \[curl\]/);
}

export async function open(url) {
  await callLikeCurl(url);
  const client = await Client.connect(url);
  // `close` leaves the heartbeat's stream open until the process exits, and this process outlives its clients.
  const heartbeat = client.abort_controller;
  const add = async (word) => (await client.predict("/add_word", [word])).data[0];
  const [pod] = (await add("first")).split(" ");
  return {
    pod,
    use: async () => assert.equal(await add("second"), `${pod} has [first second]`),
    async close() {
      client.close();
      heartbeat.abort();
    },
  };
}
