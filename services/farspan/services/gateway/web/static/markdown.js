// Renders the Markdown that models write as DOM nodes. HTML stays text, and an image becomes a link.
import { codeBlock } from "./code.js";
import { h } from "./dom.js";

const MAX_DEPTH = 8;
const FENCE = /^( *)(`{3,}|~{3,}(?!~))([^`]*)$/;
const HEADING = /^(#{1,6}) (.*)/;
const RULE = /^ {0,3}(?:-{3,}|\*{3,}|_{3,})\s*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const BLOCK_STARTS = [FENCE, HEADING, RULE, QUOTE, ITEM];
const TABLE_RULE = /^[ :|]*-[ :|-]*$/;
// Each span's length is bounded, so that markers which never close cost linear time.
const INLINE = new RegExp([
  /\\(?<escaped>[\\`*_[\]()#|~<>!.-])/,
  /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>/,
  /!?\[(?<label>[^[\]\n]{0,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})\)/,
  /(?<url>https?:\/\/[^\s<>()]{0,2000}[\w/])/,
  /\*\*(?<strong>\S.{0,999}?)\*\*(?!\*)/,
  /~~(?<del>\S.{0,999}?)~~/,
  /(?<!\w)(?<mark>[*_])(?<em>[^\s*_](?:[^*_\n]{0,998}[^\s*_])?)\k<mark>(?!\w)/,
].map((pattern) => pattern.source).join("|"), "g");

function link(target, label) {
  const isSafe = /^(https?:\/\/|mailto:)/i.test(target);
  return isSafe && h("a", { href: target, title: target, target: "_blank", rel: "noopener noreferrer" }, label);
}

function span(match, depth) {
  const { escaped, code, label, target, url } = match.groups;
  if (escaped) return escaped;
  if (code) return h("code", code);
  if (target || url) return link(target ?? url, label || (target ?? url)) || match[0];
  const tag = ["strong", "del", "em"].find((name) => match.groups[name]);
  return h(tag, inline(match.groups[tag], depth + 1));
}

function inline(text, depth = 0) {
  const nodes = [];
  let end = 0;
  for (const match of depth < MAX_DEPTH ? text.matchAll(INLINE) : []) {
    nodes.push(text.slice(end, match.index), span(match, depth));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));

function tableRow(line, tag) {
  const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  return h("tr", cells.map((cell) => h(tag, inline(cell.trim()))));
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [h("p", lines.join("\n"))];
  let at = 0;
  const takeWhile = (test) => {
    const start = at;
    while (at < lines.length && test(lines[at])) at++;
    return lines.slice(start, at);
  };
  const isTable = () => lines[at].includes("|") && lines[at + 1]?.includes("|") && TABLE_RULE.test(lines[at + 1]);
  const isProse = (line) => line.trim() && !isTable() && !BLOCK_STARTS.some((it) => it.test(line));

  function fenced([, indent, fence, language]) {
    at++;
    const code = takeWhile((line) => !line.trim().startsWith(fence));
    at++;
    return codeBlock(code.map((line) => dedent(line, indent.length)).join("\n"), language.trim());
  }

  function list([, indent, start]) {
    const element = start ? h("ol", { start: Number(start) }) : h("ul");
    for (let item; (item = ITEM.exec(lines[at] ?? "")) && !item[2] === !start; ) {
      const first = lines[at++].slice(item[0].length);
      const rest = takeWhile((line) => !line.trim() || indentOf(line) > indent.length);
      element.append(h("li", blocks([first, ...rest.map((line) => dedent(line, item[0].length))], depth + 1)));
    }
    return element;
  }

  function block(line) {
    if (FENCE.test(line)) return fenced(FENCE.exec(line));
    if (ITEM.test(line)) return list(ITEM.exec(line));
    if (QUOTE.test(line)) {
      return h("blockquote", blocks(takeWhile((it) => QUOTE.test(it)).map((it) => it.replace(QUOTE, "")), depth + 1));
    }
    if (isTable()) {
      at += 2;
      return h("table", tableRow(line, "th"), takeWhile((it) => it.includes("|")).map((it) => tableRow(it, "td")));
    }
    at++;
    const heading = HEADING.exec(line);
    if (heading) return h(`h${Math.min(6, heading[1].length + 1)}`, inline(heading[2]));
    return RULE.test(line) ? h("hr") : h("p", inline([line, ...takeWhile(isProse)].join("\n")));
  }

  const nodes = [];
  while (takeWhile((line) => !line.trim()), at < lines.length) nodes.push(block(lines[at]));
  return nodes;
}

export const markdown = (text) => h("div.markdown", blocks(text.split(/\r?\n/), 0));
