const makeObjectSchema = (properties) => ({ type: "object", properties, required: Object.keys(properties) });
const sentenceSchema = { type: "string", maxLength: 200 };

export const EXAMPLES = {
  Cascade: {
    system: "Sum up this product review in one sentence, then rate it.",
    user: "The kettle boils quickly and looks good, but it is loud and the lid sticks.",
    schema: makeObjectSchema({
      summary: sentenceSchema,
      sentiment: { enum: ["positive", "mixed", "negative"] },
      stars: { enum: [1, 2, 3, 4, 5] },
      needs_reply: { type: "boolean" },
    }),
  },
  Routing: {
    system: "Sum up what the customer wants, then choose a tool. To find an order, use track_order.",
    user: "Where is my order B-2047? It should have arrived on Monday.",
    schema: makeObjectSchema({
      summary: sentenceSchema,
      action: {
        anyOf: [
          makeObjectSchema({ tool: { const: "track_order" }, order_id: { type: "string", pattern: "^[A-Z]-[0-9]{4}$" } }),
          makeObjectSchema({ tool: { const: "reset_password" }, username: { type: "string", maxLength: 32 } }),
        ],
      },
    }),
  },
  Cycle: {
    system: "List the risks in this server room.",
    user: "The door has no lock, a pipe drips above the racks, and the last backup is a year old.",
    schema: makeObjectSchema({
      risks: {
        type: "array",
        minItems: 2,
        maxItems: 4,
        items: makeObjectSchema({ problem: sentenceSchema, severity: { enum: ["low", "medium", "high"] } }),
      },
    }),
  },
  Pricing: {
    system:
      "You propose discounts that keep customers. Offer 2 percent if churn is below 0.3, 15 percent if it is above 0.7, " +
      "and otherwise 8 percent. Never offer more than the margin.",
    user: "churn probability 0.85, lifetime value $1500.00, cart value $200.00, margin 0.20",
    schema: makeObjectSchema({
      churn_analysis: sentenceSchema,
      financial_analysis: sentenceSchema,
      margin_math: sentenceSchema,
      max_discount_percent: { type: "integer", minimum: 0, maximum: 20 },
    }),
  },
};

// Formats JSON with each short value on one line.
export function formatJson(value, indent = "") {
  if (typeof value !== "object") return JSON.stringify(value);
  const [innerIndent, isArray] = [`${indent}  `, Array.isArray(value)];
  const members = Object.entries(value).map(([key, member]) => (isArray ? "" : `"${key}": `) + formatJson(member, innerIndent));
  const [open, close] = isArray ? "[]" : "{}";
  const line = members.join(", ");
  if (line.length < 60 && !line.includes("\n")) return open + line + close;
  return `${open}\n${innerIndent}${members.join(`,\n${innerIndent}`)}\n${indent}${close}`;
}
