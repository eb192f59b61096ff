// The recent requests, each with its waterfall and its prefix cache misses.
import { describe } from "./causes.js";
import { bar, byId, h } from "./dom.js";
import { ago, count, duration, percent } from "./format.js";

const FULL_HIT = { kind: "hit", title: "Cached" };
let rows = new Map(); // by number and id. They outlast a poll, and so do their focus, selection and open state

function verdict(request, misses) {
  if (request.status === request.status.toUpperCase()) return { kind: "avoidable", title: `Failed: ${request.status}` };
  if (!misses.length) return { kind: "expected", title: request.status === "running" ? "Waiting" : "Cancelled" };
  const [worst] = misses.filter((miss) => miss.kind === "avoidable").sort((a, b) => b.size - a.size);
  return worst ?? (request.misses[0].cause === "last_block" ? FULL_HIT : misses[0]);
}

function waterfall(stages, total) {
  let end = 0;
  return stages.map(([name, seconds]) => {
    end += seconds;
    return h("div.stage", h("span", name), bar([[name, seconds]], total, end - seconds), h("span", duration(seconds)));
  });
}

function reason({ kind, title, text, size }) {
  const heading = h("div.spread", h("b", h(`span.swatch.${kind}`), title), h("span", `${count(size)} tokens`));
  return h("div", heading, text && h("p", text));
}

function gauge(left, right, segments, total) {
  return h("div", h("div.spread.muted", h("span", left), h("span", right)), bar(segments, total));
}

function draw(row, request) {
  const misses = request.misses.map(describe);
  const runs = [{ ...FULL_HIT, size: request.cached_tokens }, ...misses].filter((run) => run.size);
  const stages = Object.entries(request.stages);
  const total = stages.reduce((sum, [, seconds]) => sum + seconds, 0);
  const { kind, title } = verdict(request, misses);
  row.summary.replaceChildren(
    h("div", h("b", `#${request.number}`), row.age),
    h(`span.verdict.${kind}`, title),
    gauge(`${count(request.prompt_tokens)} in`, `${percent(request.cached_tokens, request.prompt_tokens)} cached`,
      runs.map((run) => [run.kind, run.size]), request.prompt_tokens),
    gauge(`${count(request.output_tokens)} out`, duration(total), stages, total));
  const failovers = request.failovers && `failovers: ${request.failovers}`;
  const facts = [`Request ${request.id}`, request.status, request.worker, failovers];
  row.detail.replaceChildren(
    h("div", h("h2", "Prefix cache"), runs.length ? runs.map(reason) : "It is known with the first token."),
    h("div", h("h2", "Stages"), waterfall(stages, total)),
    h("footer.muted", facts.filter(Boolean).join(" · ")));
}

function newRow() {
  const [summary, detail] = [h("summary"), h("div.detail")];
  return { summary, detail, age: h("span.muted"), element: h("details.request", summary, detail) };
}

export function updateRequests(requests) {
  const [list, earlier] = [byId("request-list"), rows];
  rows = new Map();
  for (const request of requests.toReversed()) {
    const key = `${request.number} ${request.id}`;
    const row = earlier.get(key) ?? newRow();
    if (!row.isFinal) draw(row, request);
    if (!earlier.delete(key)) list.prepend(row.element);
    row.isFinal = request.status !== "running";
    row.age.textContent = ago(request.age_s);
    rows.set(key, row);
  }
  for (const row of earlier.values()) row.element.remove();
}
