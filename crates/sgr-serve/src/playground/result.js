// Renders an output's tokens and fields. Generated text is only ever inserted as text nodes.

import { findValueSpans } from "./value_spans.js";

const HIGH_MASKED_MASS = 0.5;
const MAX_BARS = 8;

function createElement(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function formatPercent(probability) {
  return probability > 0 && probability < 0.001 ? "<0.1%" : `${(100 * probability).toFixed(1)}%`;
}

export function renderToken(text, { logprob, forced, masked_mass }) {
  const node = createElement("span", forced ? "token forced" : "token", text);
  node.title = `probability ${formatPercent(Math.exp(logprob))}, masked mass ${formatPercent(masked_mass)}`;
  return node;
}

function renderOption([name, probability], value) {
  const bar = createElement("span", "bar");
  bar.style.setProperty("--fraction", `${100 * probability}%`);
  const isSelected = name === value || name === String(JSON.parse(value));
  return createElement(
    "div",
    isSelected ? "option selected" : "option",
    createElement("span", "", name),
    bar,
    createElement("span", "", formatPercent(probability)),
  );
}

export function renderFields(report, text) {
  const { spans } = findValueSpans(text);
  return report.map((field) => {
    const value = text.slice(...spans.get(field.pointer));
    const hasHighMaskedMass = field.masked_mass > HIGH_MASKED_MASS;
    const maskedMassLabel = createElement("span", hasHighMaskedMass ? "warning" : "", `masked mass ${formatPercent(field.masked_mass)}`);
    const statistics = createElement("span", "statistics", `probability ${formatPercent(field.probability)} · `, maskedMassLabel);
    const options = Object.entries(field.options ?? {}).sort((a, b) => b[1] - a[1]);
    const notes = [
      field.hit_max_length && "Truncated by maxLength.",
      field.closed && "Restricted by the token limit: not a free choice.",
      field.options_omitted && "Its alternatives are too many or too long to score.",
    ];
    return createElement(
      "li",
      "",
      createElement("div", "heading", createElement("span", "pointer", field.pointer || "(the whole value)"), statistics),
      createElement("div", "value", value),
      ...options.slice(0, MAX_BARS).map((entry) => renderOption(entry, value)),
      ...(options.length > MAX_BARS ? [createElement("div", "statistics", `and ${options.length - MAX_BARS} less likely`)] : []),
      ...notes.filter(Boolean).map((note) => createElement("div", "warning", note)),
    );
  });
}
