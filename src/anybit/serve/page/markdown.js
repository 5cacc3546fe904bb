// Markdown's blocks, as models write them, and whole or cut off anywhere. HTML stays text.

import { copyButton, element } from "./dom.js";
import { renderInline } from "./inline.js";

const FENCE = /^([ \t]*)(`{3,}(?=[^`]*$)|~{3,})[ \t]*(\S*)/;
const HEADING = /^ {0,3}(#{1,6})[ \t](.*)/;
const RULE = /^ {0,3}([-*_])(?: ?\1){2,200} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^([ \t]{0,7})(?:[-*+]|(\d{1,9})[.)])[ \t]{1,4}/;
const MOST_DEPTH = 16;

// Each takes the lines and a position, and gives a node and the next position, or nothing.
const READERS = [readCode, readHeading, readRule, readQuote, readList, readTable];

export function renderMarkdown(text) {
  return renderBlocks(text.split(/\r?\n/), 0);
}

function renderBlocks(lines, depth) {
  if (depth > MOST_DEPTH) return [element("p", {}, [lines.join("\n")])];
  const nodes = [];
  let paragraph = [];
  const endParagraph = () => {
    const text = paragraph.join("\n");
    if (text) nodes.push(element("p", { dir: "auto" }, renderInline(text)));
    paragraph = [];
  };
  for (let at = 0; at < lines.length; ) {
    let block;
    for (const read of READERS) block ??= read(lines, at, depth);
    if (block || isBlank(lines[at])) endParagraph();
    else paragraph.push(lines[at]);
    if (block) nodes.push(block.node);
    at = block?.next ?? at + 1;
  }
  endParagraph();
  return nodes;
}

function readCode(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return;
  const closes = (line) =>
    indentOf(line) < indentOf(indent) + 4 &&
    line.trim().startsWith(fence) &&
    !line.trim().replaceAll(fence[0], "");
  const end = endOf(lines, at + 1, (line) => !closes(line));
  const code = lines.slice(at + 1, end).map((line) => dedent(line, indentOf(indent))).join("\n");
  const node = element("div", { className: "code" }, [
    element("div", { className: "bar" }, [
      element("span", {}, [language.slice(0, 30)]),
      copyButton("code", () => code),
    ]),
    element("pre", {}, [element("code", {}, [code])]),
  ]);
  return { node, next: end + 1 };
}

function readHeading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  if (!marks) return;
  const tag = `h${Math.min(6, marks.length + 1)}`; // the page has the h1
  return { node: element(tag, { dir: "auto" }, renderInline(text.trim())), next: at + 1 };
}

function readRule(lines, at) {
  if (RULE.test(lines[at])) return { node: element("hr"), next: at + 1 };
}

function readQuote(lines, at, depth) {
  const next = endOf(lines, at, (line) => QUOTE.test(line));
  if (next === at) return;
  const inner = lines.slice(at, next).map((line) => line.replace(QUOTE, ""));
  return { node: element("blockquote", {}, renderBlocks(inner, depth + 1)), next };
}

function readList(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return;
  const node = first[2] ? element("ol", { start: Number(first[2]) }) : element("ul");
  let item = first;
  while (item && !item[2] === !first[2] && !RULE.test(lines[at])) {
    const [marker, indent] = item;
    const isInside = (line) => isBlank(line) || indentOf(line) >= indentOf(indent) + 2;
    const end = endOf(lines, at + 1, isInside);
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, marker.length));
    const inner = [lines[at].slice(marker.length), ...rest];
    node.append(element("li", {}, renderBlocks(inner, depth + 1)));
    at = end;
    item = ITEM.exec(lines[at] ?? "");
  }
  return { node, next: at };
}

function readTable(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return;
  const rules = cellsOf(lines[at + 1]);
  if (!rules.every((each) => /^:?-+:?$/.test(each))) return;
  const sides = rules.map((each) => (!each.endsWith(":") ? "" : each[0] === ":" ? "center" : "right"));
  const cell = (tag, text, column) =>
    element(tag, { className: sides[column] ?? "" }, renderInline(text));
  const row = (tag, line) => element("tr", {}, cellsOf(line).map((...each) => cell(tag, ...each)));
  const next = endOf(lines, at + 2, (line) => line.includes("|"));
  const table = element("table", {}, [
    element("thead", {}, [row("th", lines[at])]),
    element("tbody", {}, lines.slice(at + 2, next).map((line) => row("td", line))),
  ]);
  return { node: element("div", { className: "table" }, [table]), next };
}

function cellsOf(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((each) => each.trim().replaceAll("\\|", "|"));
}

function endOf(lines, at, continues) {
  while (at < lines.length && continues(lines[at])) at++;
  return at;
}

function isBlank(line) {
  return !line.trim();
}

function indentOf(line) {
  return /^[ \t]*/.exec(line)[0].replaceAll("\t", "    ").length;
}

function dedent(line, columns) {
  let at = 0;
  while (columns > 0 && (line[at] === " " || line[at] === "\t")) columns -= line[at++] === " " ? 1 : 4;
  return line.slice(at);
}
