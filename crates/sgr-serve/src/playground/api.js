// A client for the server's routes. Their paths are relative, so the page works behind a proxy's prefix too.

export class ApiError extends Error {
  constructor({ message, pointer }) {
    super(message);
    this.pointer = pointer;
  }
}

async function sendRequest(path, apiKey, init = {}) {
  const headers = { "Content-Type": "application/json", ...(apiKey && { Authorization: `Bearer ${apiKey}` }) };
  const response = await fetch(path, { ...init, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new ApiError(body.error ?? { message: `The server returned ${response.status}.` });
}

export async function fetchModelName(apiKey) {
  return (await (await sendRequest("v1/models", apiKey)).json()).data[0].id;
}

// The schema is sent as a string, since parsing it here would round its numbers and reorder some keys.
export function checkSchema(text, apiKey) {
  const body = JSON.stringify({ structured_outputs: { json: text } });
  return sendRequest("v1/structured_outputs/check", apiKey, { method: "POST", body });
}

export async function* streamChoices(request, apiKey, signal) {
  const body = JSON.stringify({ ...request, stream: true, logprobs: true });
  const response = await sendRequest("v1/chat/completions", apiKey, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let buffer = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the response ended.");
    const events = (buffer + value).split("\n\n");
    buffer = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error);
      yield chunk.choices[0];
    }
  }
}

export async function fetchCounters() {
  const text = await fetch("metrics").then((response) => response.text(), () => "");
  const readCounter = (name) => Number(text.match(new RegExp(`^${name}(?:{.*})? (.*)$`, "m"))?.[1]);
  return { tokenCount: readCounter("vllm:generation_tokens_total"), passCount: readCounter("sgr_passes_total") };
}
