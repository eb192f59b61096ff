// The live view: throughput, the queue, and each worker's health and cache.
import { bar, byId, h } from "./dom.js";
import { count, gibibytes, percent } from "./format.js";

const NUM_SAMPLES = 60;
const samples = [];
let previous = null;

function chart(values) {
  const shape = (tag, attributes) => {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    return element;
  };
  const [top, last] = [Math.max(1, ...values), Math.max(1, values.length - 1)];
  const points = values.map((value, index) => `${index / last},${1 - value / top}`).join(" ");
  const svg = shape("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none", "aria-hidden": true });
  svg.append(shape("polygon", { points: `0,1 ${points} 1,1` }), shape("polyline", { points }));
  return svg;
}

function tile(name, label) {
  const values = samples.map((sample) => sample[name]);
  return h("div.card.tile", h("span.muted", label), h("strong", count(values.at(-1))), chart(values));
}

function tier({ name, used, size, unit }) {
  const amounts = unit === "bytes"
    ? `${gibibytes(used)} of ${gibibytes(size)}`
    : `${count(used)} of ${count(size)} tokens`;
  const label = name === "Device" ? "Device cache in use" : `${name} cache`;
  return h("div", h("div.spread.muted", h("span", label), h("span", amounts)), bar([["used", used]], size));
}

function workerCard(worker, index) {
  const load = `${worker.running} running · ${worker.waiting} waiting · ${worker.preemptions} preemptions`;
  return h("div.card.worker",
    h("div.spread", h("b", `Worker ${index}`), h(`span.health.${worker.health}`, worker.health)),
    h("p.muted", [worker.address, ...(worker.traits ?? [])].join(" · ")),
    worker.health !== "down" && h("p", load),
    worker.tiers.map(tier));
}

export function updateLive(state) {
  const { totals, workers } = state;
  const elapsedS = previous ? state.clock_s - previous.clock_s : 0;
  const rate = (read) => (elapsedS > 0 ? Math.max(0, read(totals) - read(previous.totals)) / elapsedS : 0);
  const sum = (name) => workers.reduce((total, worker) => total + worker[name], 0);
  samples.push({
    output: rate((it) => it.output_tokens),
    prefill: rate((it) => it.prompt_tokens - it.cached_tokens),
    running: sum("running"),
    waiting: sum("waiting"),
  });
  if (samples.length > NUM_SAMPLES) samples.shift();
  previous = state;
  const summary = `Since it started: ${count(totals.requests)} requests, ${count(totals.output_tokens)} output tokens, `
    + `and ${count(totals.prompt_tokens)} prompt tokens`
    + (totals.prompt_tokens ? `, ${percent(totals.cached_tokens, totals.prompt_tokens)} of them cached.` : ".");
  byId("live-view").replaceChildren(
    h("h1", "This server now"),
    h("p.lead", summary),
    h("div.tiles", tile("output", "Output tokens/s"), tile("prefill", "Prefill tokens/s"),
      tile("running", "Running"), tile("waiting", "Waiting")),
    h("h2", "Workers"),
    h("div.workers", workers.map(workerCard)));
}
