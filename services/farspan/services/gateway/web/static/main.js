// Switches between the views, and polls the server while the page is visible.
import { get } from "./api.js";
import { updateChat } from "./chat.js";
import { updateConnect } from "./connect.js";
import { byId } from "./dom.js";
import { updateLive } from "./live.js";
import { updateRequests } from "./requests.js";

const POLL_MS = 1000;
const tabs = [...document.querySelectorAll("nav a")];
let pollNow = () => {};

function showView() {
  const current = tabs.find((tab) => tab.hash === location.hash) ?? tabs[0];
  for (const tab of tabs) {
    tab.ariaCurrent = tab === current ? "page" : null;
    byId(`${tab.hash.slice(1)}-view`).hidden = tab !== current;
  }
  pollNow();
}

function showStatus(health, text) {
  byId("status").className = `health ${health}`;
  if (byId("status").textContent !== text) byId("status").textContent = text;
}

async function poll() {
  const state = await get("web/state");
  showStatus(state.is_ready ? "serving" : "starting", state.is_ready ? state.model : "Not ready");
  for (const update of [updateChat, updateLive, updateConnect]) update(state);
  if (!byId("requests-view").hidden) updateRequests(await get("web/requests"));
}

addEventListener("hashchange", showView);
showView();
for (;;) {
  if (!document.hidden) await poll().catch((error) => showStatus("down", `No answer: ${error.message}`));
  await new Promise((resolve) => setTimeout((pollNow = resolve), POLL_MS));
}
