// Markdown within a paragraph. Every pattern is bounded, so the time grows with the text alone.

import { element } from "./dom.js";

const TOKEN = new RegExp(
  [
    /\\(?<escaped>[\\`*_#|~<>+.!$-])/, // \( and \[ stay, since models write mathematics with them
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>[^]*?[^`])\k<ticks>(?!`)/,
    /(?<image>!?)\[(?<label>(?:[^[\]\n]|\[[^[\]\n]{0,99}\]){0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,99}\)){1,2000})(?: "[^"\n]{0,300}")?\)/,
    /<(?<bracketed>(?:https?|mailto):[^\s<>]{1,2000})>/,
    /(?<bare>https?:\/\/(?:[^\s<>()`]|\([^\s<>()]{0,99}\)){1,2000})(?<![.,;:!?*_~'"\]])/,
    /(?<run>\*+|_+|~~)/,
  ]
    .map((each) => each.source)
    .join("|"),
  "g",
);
const SCHEMES = ["http:", "https:", "mailto:"];
const WORD = /[\p{L}\p{N}]/u;
const MOST_OPENERS = 32;

export function renderInline(text, isInLink = false) {
  const nodes = [];
  const openers = [];
  let end = 0;
  for (const match of text.matchAll(TOKEN)) {
    const { escaped, code, image, label, target, bracketed, bare, run } = match.groups;
    nodes.push(text.slice(end, match.index));
    end = match.index + match[0].length;
    if (escaped) nodes.push(escaped);
    else if (code) nodes.push(element("code", {}, [code.replace(/^ ([^]+) $/, "$1")]));
    else if (run) addRun(run, text[match.index - 1] ?? " ", text[end] ?? " ", nodes, openers);
    else if (isInLink) nodes.push(match[0]);
    // An image is only a link, since loading it would send its address, and all that is in it.
    else if (image) nodes.push(link(target, [`Image: ${label || target}`]) ?? match[0]);
    else if (target) nodes.push(link(target, renderInline(label || target, true)) ?? match[0]);
    else nodes.push(link(bracketed ?? bare, [bracketed ?? bare]) ?? match[0]);
  }
  return [...nodes, text.slice(end)].filter(Boolean);
}

function link(target, children) {
  if (!URL.canParse(target)) return null;
  const { protocol, href } = new URL(target);
  const properties = { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  return SCHEMES.includes(protocol) ? element("a", properties, children) : null;
}

// A run of *, _ or ~ closes what it can, and the rest of it may open.
function addRun(run, before, after, nodes, openers) {
  const mark = run[0];
  const isPlain = run.length > 3 || (/\d/.test(before) && /\d/.test(after)); // as in 2*3*4
  const opens = !isPlain && /\S/.test(after) && !(mark === "_" && WORD.test(before));
  const closes = !isPlain && /\S/.test(before) && !(mark === "_" && WORD.test(after));
  const fits = (opener) => opener.mark === mark && !(opens && opener.length + run.length === 3);
  let left = run.length;
  while (closes && left && openers.some(fits)) {
    openers.length = openers.findLastIndex(fits) + 1;
    const opener = openers.at(-1);
    const used = Math.min(2, opener.left, left);
    const tag = mark === "~" ? "del" : used === 2 ? "strong" : "em";
    nodes.push(element(tag, {}, nodes.splice(opener.at + 1)));
    opener.left -= used;
    left -= used;
    nodes[opener.at] = mark.repeat(opener.left);
    if (!opener.left) openers.pop();
  }
  if (opens && left) openers.push({ mark, length: run.length, left, at: nodes.length });
  if (openers.length > MOST_OPENERS) openers.shift();
  nodes.push(mark.repeat(left));
}
