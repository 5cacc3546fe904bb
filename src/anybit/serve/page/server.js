// The server's routes. Their addresses are relative, so that the page works under a proxy's prefix.

export class KeyError extends Error {}

export async function chatModels(key) {
  const { data } = await (await request("v1/models", key)).json();
  return data.filter((each) => each.kind === "chat");
}

// Yields the chunks of OpenAI's stream.
export async function* streamAnswer(model, messages, key, signal) {
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ model, messages, stream: true, stream_options });
  const response = await request("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw new Error("The connection broke before the answer's end.");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function request(address, key, options = {}) {
  const headers = { "content-type": "application/json" };
  if (key) headers.authorization = `Bearer ${key}`;
  const response = await fetch(address, { ...options, headers }).catch(() => {
    throw new Error("The server does not answer. Is `anybit serve` still running?");
  });
  if (response.status === 401) throw new KeyError("The key is missing or wrong.");
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null); // a proxy's own may be HTML
  throw new Error(refusal?.error?.message ?? `The server answered with status ${response.status}.`);
}
