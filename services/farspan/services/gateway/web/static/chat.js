// The conversation: its messages, pasted images, tool results and replays.
import { byId, h } from "./dom.js";
import { Reply } from "./reply.js";
import { requestFor } from "./settings.js";

const [transcript, input, attachments, notice] = ["transcript", "message", "attachments", "notice"].map(byId);
let messages = [];
let unansweredCalls = [];
let running = null; // the AbortController of the reply that is streaming
let acceptsImages = false;

export function updateChat(state) {
  acceptsImages = state.accepts_media;
  showControls();
}

function showControls() {
  const [call] = unansweredCalls;
  const invitation = acceptsImages ? "Write a message, or paste an image" : "Write a message";
  input.placeholder = call ? `Write the result of ${call.function.name}` : invitation;
  byId("send").textContent = running ? "Stop" : "Send";
}

async function generate(request, place) {
  const reply = new Reply();
  place(reply.element);
  running = new AbortController();
  showControls();
  await reply.stream(request, running.signal);
  running = null;
  showControls();
  return reply;
}

function offerReplay(reply, request) {
  const button = h("button", { title: `Seed ${reply.seed}` }, "Replay with this seed");
  button.onclick = async () => {
    if (running) return;
    const replay = await generate({ ...request, seed: reply.seed }, (element) => reply.element.after(element));
    if (replay.usage) replay.footer.append(h("b", `Replay: ${replay.equals(reply) ? "identical" : "different"}`));
  };
  reply.footer.append(button);
}

function nextMessage(text, urls) {
  const images = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = images.length ? [...images, { type: "text", text }] : text;
  const [call] = unansweredCalls;
  return call ? { role: "tool", tool_call_id: call.id, content } : { role: "user", content };
}

async function send() {
  const text = input.value;
  const urls = [...attachments.querySelectorAll("img")].map((image) => image.src);
  if (!text.trim() && !urls.length) return;
  const [history, calls, message] = [messages, unansweredCalls, nextMessage(text, urls)];
  const request = requestFor([...history, message]);
  const question = h("article.question", urls.map((src) => h("img", { src, alt: "Pasted image" })), text);
  transcript.append(question);
  input.value = notice.textContent = "";
  attachments.replaceChildren();
  history.push(message);
  unansweredCalls = calls.slice(1);
  if (unansweredCalls.length) return showControls();
  const reply = await generate(request, (element) => {
    transcript.append(element);
    scrollTo(0, document.documentElement.scrollHeight);
  });
  if (messages !== history) return; // a new chat has begun
  if (reply.isEmpty && !reply.usage) { // refused or stopped, so the message is handed back
    history.pop();
    unansweredCalls = calls;
    input.value ||= text;
    urls.forEach(attach);
  } else {
    unansweredCalls = reply.finishReason === "tool_calls" ? reply.calls : []; // any others may be incomplete
    history.push(unansweredCalls.length ? { ...reply.message, tool_calls: reply.calls } : reply.message);
    if (reply.usage) offerReplay(reply, request);
  }
  showControls();
}

function attach(src) {
  const button = h("button", { type: "button", title: "Remove" }, h("img", { src, alt: "Remove this image" }));
  button.onclick = () => button.remove();
  attachments.append(button);
}

function takeImages(event, transfer) {
  const files = [...transfer.files].filter((file) => file.type.startsWith("image/"));
  if (!files.length) return;
  event.preventDefault();
  notice.textContent = acceptsImages ? "" : "This model takes no images.";
  for (const file of acceptsImages ? files : []) {
    const reader = new FileReader();
    reader.onload = () => attach(reader.result);
    reader.readAsDataURL(file);
  }
}

input.onpaste = (event) => takeImages(event, event.clipboardData);
input.ondrop = (event) => takeImages(event, event.dataTransfer);
input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("composer").requestSubmit();
};
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running) running.abort();
  else send().catch((error) => (notice.textContent = error.message));
};
byId("new-chat").onclick = () => {
  running?.abort();
  [messages, unansweredCalls] = [[], []];
  transcript.replaceChildren();
  showControls();
};
