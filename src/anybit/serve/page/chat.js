// A chat as plain data, which is also how it is stored, and the writing of its next answer.

import { streamAnswer } from "./server.js";
import { newId } from "./storage.js";

export function newChat(model, system) {
  return { id: newId(), model, system, messages: [], changedAt: Date.now() };
}

export function newAnswer(model) {
  return { role: "assistant", model, text: "", reasoning: "", tokens: 0, rate: 0, end: "", error: "" };
}

export function titleOf(chat) {
  return chat.messages[0]?.text.trim().slice(0, 80) || "Image";
}

// Fills in the chat's last message. Its `end` becomes the server's finish_reason, or "stopped".
export async function writeAnswer(chat, model, key, signal, onChange) {
  const answer = chat.messages.at(-1);
  const start = { time: performance.now(), tokens: 0 };
  let first;
  try {
    for await (const chunk of streamAnswer(model.id, asRequest(chat, model.vision), key, signal)) {
      const { delta, finish_reason } = chunk.choices[0] ?? {};
      const now = { time: performance.now(), tokens: chunk.usage?.completion_tokens ?? 0 };
      answer.text += delta?.content ?? "";
      answer.reasoning += delta?.reasoning_content ?? "";
      answer.end = finish_reason ?? answer.end;
      if (now.tokens > answer.tokens) {
        // The wait for the first token is left out, unless all has come at once.
        const since = now.time - (first ??= now).time > 20 ? first : start;
        answer.tokens = now.tokens;
        answer.rate = (1000 * (now.tokens - since.tokens)) / Math.max(1, now.time - since.time);
      }
      onChange();
    }
  } catch (error) {
    if (!signal.aborted) throw error;
    answer.end = "stopped";
  }
}

// A question that was refused is left out, or it would be refused again with every later one.
function asRequest({ system, messages }, sees) {
  const hasFailed = (message) => message?.error && !message.text;
  const turns = messages
    .slice(0, -1)
    .filter((message, index) => !hasFailed(message) && !hasFailed(messages[index + 1]))
    .map(({ role, text, images = [] }) => {
      const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
      return { role, content: sees && parts.length ? [...parts, { type: "text", text }] : text };
    });
  return system.trim() ? [{ role: "system", content: system }, ...turns] : turns;
}
