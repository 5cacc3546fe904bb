// Shows a chat's messages.

import { copyButton, element, updateChildren } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

const ENDS = { length: "cut off at the limit on tokens", stopped: "stopped", "": "interrupted" };

export function questionView({ text, images }) {
  const pictures = images.map((src) => element("img", { src, alt: "Your image" }));
  return element("article", { className: "user", ariaLabel: "You" }, [
    ...(images.length ? [element("div", { className: "images" }, pictures)] : []),
    ...(text ? [element("p", { dir: "auto" }, [text])] : []),
  ]);
}

// `onRetry` is given for a chat's last answer alone.
export class AnswerView {
  #answer;
  #summary = element("summary");
  #reasoning = element("div", { className: "prose" });
  #fold = element("details", {}, [this.#summary, this.#reasoning]);
  #text = element("div", { className: "prose answer" });
  #problem = element("p", { className: "problem" });
  #facts = element("span", { className: "hint" });
  #copy = copyButton("answer", () => this.#answer.text);
  #retry = element("button", {}, ["Try again"]);

  constructor(answer, onRetry) {
    this.#answer = answer;
    this.#retry.onclick = onRetry;
    this.#fold.ontoggle = () => this.#showReasoning();
    const about = element("div", { className: "about" }, [this.#facts, this.#copy, this.#retry]);
    const parts = [this.#fold, this.#text, this.#problem, about];
    this.node = element("article", { className: "assistant", ariaLabel: "Model" }, parts);
  }

  update(isWriting) {
    const { model, text, reasoning, tokens, rate, end, error } = this.#answer;
    this.node.ariaBusy = String(isWriting);
    this.#fold.hidden = !reasoning;
    const summary = isWriting && !text ? "Reasoning…" : "Reasoning";
    if (this.#summary.textContent !== summary) this.#summary.textContent = summary;
    this.#showReasoning();
    updateChildren(this.#text, renderMarkdown(text));
    this.#problem.textContent = error;
    const facts = [
      model.split("/").at(-1),
      tokens && `${tokens.toLocaleString()} token${tokens === 1 ? "" : "s"}`,
      tokens > 1 && `${rate.toFixed(1)} tokens/s`,
      !isWriting && !error && ENDS[end],
    ];
    this.#facts.textContent = facts.filter(Boolean).join(" · ");
    this.#copy.hidden = isWriting || !text;
    this.#retry.hidden = isWriting || !this.#retry.onclick;
  }

  #showReasoning() {
    if (this.#fold.open) updateChildren(this.#reasoning, renderMarkdown(this.#answer.reasoning));
  }
}
