// The words for each cause of a prefix cache miss that history/misses.py finds.
import { count } from "./format.js";

const avoidable = (title, text) => ({ kind: "avoidable", title, text });
const expected = (title, text) => ({ kind: "expected", title, text });

const CAUSES = {
  new: () => expected("New prompt", "No recent request had these tokens."),
  appended: ({ other }) => expected(`Continues #${other}`, `It begins as #${other} does. These tokens are new.`),
  new_conversation: ({ other }) => expected(
    "New conversation", `It has the tools and system prompt of #${other}, and another first message.`),
  last_block: () => expected("Last block", "A prompt's last block is always computed."),
  short: () => expected("Shorter than a block", "Only whole blocks of 128 tokens are cached."),
  changed: ({ other, start, parts }) => avoidable(
    `Differs from #${other}${parts.length ? `: ${parts[0]}` : ""}`,
    `The first difference is between tokens ${count(start)} and ${count(start + 128)}, so the rest was computed.`
      + (parts.length ? ` What differs: ${parts.join("; ")}.` : "")),
  evicted: () => avoidable("Evicted", "They were computed before. A larger cache, or offloading, would keep them."),
  restarted: ({ other }) => avoidable("Worker restarted", `The worker has restarted since it computed #${other}.`),
  other_worker: () => avoidable("Routed to another worker", "They were computed on a worker other than this one."),
  no_snapshot: () => avoidable(
    "No snapshot", "The blocks were cached, but not this hybrid model's state at their end. It is from now on."),
  caching_off: () => avoidable("Caching is off", "The worker was started with --no-enable-prefix-caching."),
  prompt_logprobs: () => expected("Prompt logprobs", "Scoring a prompt needs each of its tokens to be computed."),
};

export const describe = (miss) => ({ ...CAUSES[miss.cause](miss), size: miss.end - miss.start });
