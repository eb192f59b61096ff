// Settings to copy for each kind of agent, with this server's address, model and context length.
import { hasKey } from "./api.js";
import { codeBlock } from "./code.js";
import { byId, h } from "./dom.js";

const shell = (text) => (/^[\w:/.-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
const quoted = JSON.stringify;
let shown = "";

const recipes = (url, model, length, key) => [
  ["Claude Code", "Shell", `export ANTHROPIC_BASE_URL=${shell(url)}
export ANTHROPIC_AUTH_TOKEN=${key}
export CLAUDE_CODE_MAX_CONTEXT_TOKENS=${length}
claude`],
  ["Codex", "~/.codex/config.toml", `# Set FARSPAN_API_KEY=${key} in Codex's environment.
model = ${quoted(model)}
model_provider = "farspan"
model_context_window = ${length}

[model_providers.farspan]
name = "Farspan"
base_url = ${quoted(`${url}/v1`)}
env_key = "FARSPAN_API_KEY"
wire_api = "responses"`],
  ["Anything OpenAI-compatible", "Shell", `# The model's name is ${quoted(model)}.
export OPENAI_BASE_URL=${shell(`${url}/v1`)}
export OPENAI_API_KEY=${key}`],
  ["The anthropic SDK", "Python", `from anthropic import Anthropic

client = Anthropic(base_url=${quoted(url)}, api_key="${key}")
messages = [{"role": "user", "content": "Name a river."}]
print(client.messages.create(model=${quoted(model)}, max_tokens=40, messages=messages).content)`],
  ["openai-agents", "Python", `from agents import Agent, OpenAIResponsesModel, Runner, set_tracing_disabled
from openai import AsyncOpenAI

set_tracing_disabled(True)  # or it sends its traces to OpenAI
client = AsyncOpenAI(base_url=${quoted(`${url}/v1`)}, api_key="${key}")
agent = Agent("assistant", model=OpenAIResponsesModel(${quoted(model)}, client))
print(Runner.run_sync(agent, "Name a river.").final_output)`],
];

export function updateConnect(state) {
  if (!state.max_model_len) return;
  const url = new URL(".", location.href).href.slice(0, -1);
  const all = recipes(url, state.model, state.max_model_len, hasKey() ? "YOUR_KEY" : "unused");
  if (shown === String(all)) return;
  shown = String(all);
  byId("connect-view").replaceChildren(
    h("h1", "Connect an agent"),
    h("p.lead", `Farspan ${state.version} speaks Chat Completions, Messages and Responses at this address.`),
    ...all.flatMap(([title, caption, text]) => [h("h2", title), codeBlock(text, caption)]));
}
