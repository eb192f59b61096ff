// Calls the server, and asks for its API key when it wants one. URLs are relative, so any path prefix works.
import { byId } from "./dom.js";

const KEY_ITEM = "farspan-api-key";
let keyEntered = null;

export const hasKey = () => sessionStorage.getItem(KEY_ITEM) !== null;

function askForKey() {
  keyEntered ??= new Promise((resolve) => {
    const dialog = byId("key-dialog");
    byId("key-error").textContent = hasKey() ? "That key was refused." : "";
    byId("key").value = "";
    dialog.onclose = () => keyEntered && !dialog.open && dialog.showModal();
    dialog.querySelector("form").onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(KEY_ITEM, byId("key").value.trim());
      keyEntered = null;
      dialog.close();
      resolve();
    };
    dialog.showModal();
  });
  return keyEntered;
}

async function call(path, options) {
  for (;;) {
    const headers = { "Content-Type": "application/json" };
    if (hasKey()) headers.Authorization = `Bearer ${sessionStorage.getItem(KEY_ITEM)}`;
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    if (response.status !== 401) throw new Error(body?.error?.message ?? `HTTP ${response.status}`);
    await askForKey();
  }
}

export const get = async (path) => (await call(path)).json();

/** The chunks of a streamed chat completion. Throws if the stream fails or is cut short. */
export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((it) => it.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
