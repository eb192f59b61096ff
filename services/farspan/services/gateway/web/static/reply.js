// One reply of the model: gathers its chunks, and draws it.
import { streamChat } from "./api.js";
import { codeBlock } from "./code.js";
import { h } from "./dom.js";
import { count, duration } from "./format.js";
import { markdown } from "./markdown.js";

export class Reply {
  content = "";
  reasoning = "";
  calls = [];
  #reasoningText = h("div");
  #fold = h("details.reasoning", { hidden: true }, h("summary", "Reasoning"), this.#reasoningText);
  #body = h("div");
  #nextDrawAt = 0;
  #timer = null;
  footer = h("footer.muted");
  element = h("article.reply", this.#fold, this.#body, this.footer);

  /** The reply as a message of the history, without its calls. */
  get message() {
    const message = { role: "assistant", content: this.content };
    if (this.reasoning) message.reasoning = this.reasoning;
    return message;
  }

  get isEmpty() {
    return !(this.content || this.reasoning || this.calls.length);
  }

  equals(other) {
    const output = (reply) => JSON.stringify([reply.reasoning, reply.content, reply.calls.map((it) => it.function)]);
    return output(this) === output(other);
  }

  async stream(request, signal) {
    const sentAt = performance.now();
    let firstAt, lastAt;
    this.element.ariaBusy = "true";
    try {
      for await (const chunk of streamChat(request, signal)) {
        this.seed = chunk.seed ?? this.seed;
        this.usage = chunk.usage ?? this.usage;
        const [choice] = chunk.choices;
        if (!choice) continue;
        this.#add(choice.delta);
        this.finishReason = choice.finish_reason ?? this.finishReason;
        lastAt = performance.now();
        if (!this.isEmpty) firstAt ??= lastAt;
        this.#timer ??= setTimeout(() => this.#draw(), this.#nextDrawAt - lastAt);
      }
      this.#showUsage(((firstAt ?? lastAt) - sentAt) / 1000, (lastAt - (firstAt ?? lastAt)) / 1000);
    } catch (error) {
      this.footer.append(signal.aborted ? h("span", "Stopped") : h("span.error", { role: "alert" }, error.message));
    }
    this.#draw();
    this.element.ariaBusy = "false";
  }

  #add(delta) {
    this.content += delta.content ?? "";
    this.reasoning += delta.reasoning ?? "";
    for (const { index, id, function: part } of delta.tool_calls ?? []) {
      this.calls[index] ??= { id, type: "function", function: { name: "", arguments: "" } };
      this.calls[index].function.name += part?.name ?? "";
      this.calls[index].function.arguments += part?.arguments ?? "";
    }
  }

  #draw() {
    clearTimeout(this.#timer);
    this.#timer = null;
    const startedAt = performance.now();
    const page = document.documentElement;
    const follows = this.element.offsetParent && page.scrollHeight - page.scrollTop - page.clientHeight < 120;
    this.#fold.hidden = !this.reasoning;
    this.#reasoningText.textContent = this.reasoning.trim();
    const calls = this.calls.map((it) => codeBlock(it.function.arguments, `Tool call: ${it.function.name}`));
    this.#body.replaceChildren(markdown(this.content), ...calls);
    if (follows) page.scrollTop = page.scrollHeight;
    // A long reply is drawn less often, so that drawing takes a tenth of the time at most.
    this.#nextDrawAt = startedAt + Math.max(40, 10 * (performance.now() - startedAt));
  }

  #showUsage(firstTokenS, decodeS) {
    const { completion_tokens: output, prompt_tokens: prompt, prompt_tokens_details: details } = this.usage;
    const facts = [
      `${count(output)} tokens${this.finishReason === "length" ? ", cut at the limit" : ""}`,
      output > 1 && decodeS > 0 && `${((output - 1) / decodeS).toFixed(1)} tokens/s`,
      `first in ${duration(firstTokenS)}`,
      `${count(details?.cached_tokens ?? 0)} of ${count(prompt)} cached`,
    ];
    this.footer.append(...facts.filter(Boolean).map((fact) => h("span", fact)));
  }
}
