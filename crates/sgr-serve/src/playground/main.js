import * as api from "./api.js";
import { EXAMPLES, formatJson } from "./examples.js";
import { getLineAndColumn, findValueSpans } from "./value_spans.js";
import * as result from "./result.js";
import * as snippets from "./snippets.js";

const CHECK_DELAY_MS = 300;
const $ = (id) => document.getElementById(id);
const getApiKey = () => $("key").value.trim();

let model = "";
let abortController = null;
let checkTimer = 0;

function createButton(text, onclick, className = "") {
  return Object.assign(document.createElement("button"), { type: "button", textContent: text, onclick, className });
}

function addMessage(role, content) {
  const row = $("message").content.firstElementChild.cloneNode(true);
  row.querySelector("select").value = role;
  row.querySelector("textarea").value = content;
  row.querySelector("button").onclick = () => {
    row.remove();
    $("add-message").focus();
  };
  $("messages").append(row);
  return row;
}

function loadExample(name) {
  const { system, user, schema } = EXAMPLES[name];
  for (const choice of $("examples").children) choice.ariaPressed = choice.textContent === name;
  $("messages").replaceChildren();
  addMessage("system", system);
  addMessage("user", user);
  $("schema").value = formatJson(schema);
  checkSchema();
}

function buildRequest() {
  const readMessage = (row) => ({ role: row.querySelector("select").value, content: row.querySelector("textarea").value });
  return {
    model,
    messages: [...$("messages").children].map(readMessage),
    temperature: $("temperature").valueAsNumber,
    max_tokens: $("max-tokens").valueAsNumber,
    structured_outputs: {
      json: $("schema").value,
      field_report: true,
      ...($("in-prompt").checked && { schema_in_prompt: true }),
      ...($("close").checked && { on_length: "close" }),
    },
  };
}

function selectSpan([start, end]) {
  const editor = $("schema");
  const [line] = getLineAndColumn(editor.value, start);
  editor.focus();
  editor.setSelectionRange(start, end);
  editor.scrollTop = (line - 3) * parseFloat(getComputedStyle(editor).lineHeight);
}

// Returns the span of the schema's error, if it has one.
async function checkSchema() {
  const text = $("schema").value;
  const { spans, errorSpan } = findValueSpans(text);
  let [message, span] = errorSpan ? ["This is not JSON.", errorSpan] : ["The schema can be enforced."];
  try {
    if (!errorSpan) await api.checkSchema(text, getApiKey());
  } catch (error) {
    const isSchemaError = error.pointer !== undefined;
    message = isSchemaError ? error.message.replace(/^structured_outputs.json: /, "") : "";
    span = isSchemaError ? (spans.get(error.pointer) ?? spans.get("")) : undefined;
  }
  if (text !== $("schema").value) return;
  const formatLocation = ([line, column]) => `Line ${line}, column ${column}:`;
  const locationButtons = span ? [createButton(formatLocation(getLineAndColumn(text, span[0])), () => selectSpan(span), "borderless")] : [];
  $("schema-status").replaceChildren(...locationButtons, message);
  $("schema-status").classList.toggle("invalid", Boolean(span));
  $("schema").ariaInvalid = Boolean(span);
  return span;
}

async function loadModelName() {
  try {
    $("model").textContent = model = await api.fetchModelName(getApiKey());
    $("key").ariaInvalid = false;
  } catch (error) {
    const needsKey = error instanceof api.ApiError;
    $("model").textContent = needsKey ? "Enter an API key to begin." : "The server does not respond.";
    $("key").ariaInvalid = needsKey;
  }
}

async function streamOutput(signal) {
  const [before, decoder] = [await api.fetchCounters(), new TextDecoder()];
  const startTime = performance.now();
  let [text, tokenCount, firstTokenTime] = ["", 0];
  for await (const choice of api.streamChoices(buildRequest(), getApiKey(), signal)) {
    text += choice.delta.content ?? "";
    for (const entry of choice.logprobs?.content ?? []) {
      firstTokenTime ??= performance.now();
      $("output").append(result.renderToken(decoder.decode(new Uint8Array(entry.bytes), { stream: true }), entry));
      $("first-token").textContent = `${Math.round(firstTokenTime - startTime)} ms`;
      if (tokenCount++ > 0) $("rate").textContent = ((1000 * (tokenCount - 1)) / Math.max(performance.now() - firstTokenTime, 1)).toFixed(1);
    }
    if (choice.finish_reason) {
      $("finish").textContent = choice.finish_reason;
      $("fields").replaceChildren(...result.renderFields(choice.field_report, text));
    }
  }
  const after = await api.fetchCounters();
  const tokensPerPass = (after.tokenCount - before.tokenCount) / (after.passCount - before.passCount);
  if (Number.isFinite(tokensPerPass)) $("per-pass").textContent = tokensPerPass.toFixed(2);
}

async function handleSubmit(event) {
  event.preventDefault();
  if (abortController) return abortController.abort();
  abortController = new AbortController();
  $("run").textContent = "Stop";
  $("error").hidden = true;
  for (const id of ["output", "fields"]) $(id).replaceChildren();
  for (const metric of document.querySelectorAll("dd")) metric.textContent = "–";
  try {
    const errorSpan = await checkSchema();
    if (errorSpan) return selectSpan(errorSpan);
    // On a narrow screen the result is below the form.
    $("metrics").scrollIntoView({ block: "nearest" });
    await streamOutput(abortController.signal);
  } catch (error) {
    if (abortController.signal.aborted) $("finish").textContent = "stopped";
    else Object.assign($("error"), { textContent: error.message, hidden: false });
  } finally {
    abortController = null;
    $("run").textContent = "Run";
  }
}

async function copySnippet(formatSnippet) {
  const text = formatSnippet(buildRequest(), new URL("v1", location).href, Boolean(getApiKey()));
  Object.assign($("snippet"), { value: text, hidden: false });
  try {
    await navigator.clipboard.writeText(text);
    $("copied").textContent = "Copied.";
  } catch {
    // The Clipboard API needs a secure context: localhost or HTTPS.
    $("snippet").select();
    $("copied").textContent = "Press Ctrl+C.";
  }
}

$("examples").append(...Object.keys(EXAMPLES).map((name) => createButton(name, () => loadExample(name))));
$("request").onsubmit = handleSubmit;
$("add-message").onclick = () => addMessage("user", "").querySelector("textarea").focus();
$("copy-curl").onclick = () => copySnippet(snippets.formatCurlSnippet);
$("copy-python").onclick = () => copySnippet(snippets.formatPythonSnippet);
$("key").onchange = () => loadModelName().then(checkSchema);
$("schema").oninput = () => {
  clearTimeout(checkTimer);
  checkTimer = setTimeout(checkSchema, CHECK_DELAY_MS);
};
document.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("request").requestSubmit();
};
loadExample("Cascade");
loadModelName();
