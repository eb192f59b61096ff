// A block of code, with a copy button and colours that suit most languages.
import { h } from "./dom.js";

const KEYWORDS = `as async await break case catch class const continue def elif else enum except export false False fn
  for from func function if impl import in interface let match new None null pub raise return struct throw true True try
  type use var while with yield`.split(/\s+/);
const TOKEN = new RegExp([
  /(?<comment>(?:^|[ \t])(?:#|\/\/) .*)/.source,
  /(?<string>"(?:\\.|[^"\\\n]){0,2000}"|'(?:\\.|[^'\\\n]){0,200}')/.source,
  /(?<number>\b\d[\d._]*\b)/.source,
  `(?<keyword>\\b(?:${KEYWORDS.join("|")})\\b)`,
].join("|"), "gm");

function highlight(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(TOKEN)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    nodes.push(text.slice(end, match.index), h(`span.${kind}`, match[0]));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

export function codeBlock(text, caption) {
  const code = h("code", caption ? highlight(text) : text);
  const button = h("button", { type: "button" }, "Copy");
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code); // a page over plain HTTP has no clipboard, except on loopback
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return h("figure.code", h("figcaption", h("span", caption), button), h("pre", code));
}
