// The chat's settings. An empty field leaves the server's default.
import { byId, h } from "./dom.js";

const number = (limits) => h("input", { type: "number", step: "any", placeholder: "default", ...limits });
const NUMBERS = {
  temperature: ["Temperature", number({ min: 0 })],
  top_p: ["Top-p", number({ min: 0, max: 1 })],
  top_k: ["Top-k", number({ min: 0, step: 1 })],
  min_p: ["Min-p", number({ min: 0, max: 1 })],
  repetition_penalty: ["Repetition penalty", number({ min: 0 })],
  max_tokens: ["Max tokens", number({ min: 1, step: 1 })],
  seed: ["Seed", number({ min: 0, max: Number.MAX_SAFE_INTEGER, step: 1, placeholder: "random" })],
};
const modes = ["enabled", "disabled", "adaptive"];
const thinking = h("select", new Option("default", ""), modes.map((mode) => new Option(mode)));
const system = h("textarea", { rows: 2 });
const tools = h("textarea", { rows: 2, placeholder: '[{"type": "function", "function": {"name": "get_time"}}]' });

const fields = [...Object.values(NUMBERS), ["Thinking", thinking], ["System prompt", system], ["Tools (JSON)", tools]];
byId("settings").append(...fields.map(([label, field]) => h("label", label, field)));

function show(isShown) {
  byId("settings").hidden = !isShown;
  byId("show-settings").ariaExpanded = String(isShown);
}
byId("show-settings").onclick = () => show(byId("settings").hidden);
byId("settings").addEventListener("invalid", () => show(true), true);

/** The request for these messages. Throws if the tools are not JSON. */
export function requestFor(messages) {
  const request = { messages: [...(system.value ? [{ role: "system", content: system.value }] : []), ...messages] };
  for (const [name, [, field]] of Object.entries(NUMBERS)) if (field.value) request[name] = Number(field.value);
  if (thinking.value) request.thinking_mode = thinking.value;
  try {
    if (tools.value.trim()) request.tools = JSON.parse(tools.value);
  } catch (error) {
    throw new Error(`The tools are not JSON: ${error.message}`);
  }
  return request;
}
