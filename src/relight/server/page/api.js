// Calls the server, and asks for its key when it wants one. Paths are relative, for the sake of proxies.

import { byId } from "./dom.js";

const KEY = "relight-api-key";
let asking = null;

function askForKey() {
  asking ??= new Promise((resolve) => {
    const dialog = byId("key-dialog");
    if (sessionStorage.getItem(KEY)) {
      byId("key-note").textContent = "The server refused that key.";
      byId("key-note").className = "bad";
    }
    dialog.onclose = () => asking && !dialog.open && dialog.showModal(); // nothing works without it
    byId("key-form").onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(KEY, byId("key").value.trim());
      byId("key").value = "";
      asking = null;
      dialog.close();
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

// A header holds bytes, and the server compares the key's UTF-8.
const asHeader = (text) => String.fromCharCode(...new TextEncoder().encode(text));

export async function call(path, { body, signal, patience } = {}) {
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const response = await fetch(path, {
      method: body ? "POST" : "GET",
      body: body && JSON.stringify(body),
      headers: { "content-type": "application/json", ...(key && { "x-api-key": asHeader(key) }) },
      signal: signal ?? AbortSignal.timeout(patience),
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const refusal = await response.json().catch(() => null);
      throw new Error(refusal?.error?.message ?? `The server answered ${response.status}.`);
    }
    await askForKey();
  }
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection ended before the reply did.");
}
