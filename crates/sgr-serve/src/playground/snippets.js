// Formats a request as code. A snippet reads the API key from the environment, and never contains it.

const API_KEY_VARIABLE = "VLLM_API_KEY";

function formatBody(request) {
  const { json, ...options } = request.structured_outputs;
  const text = JSON.stringify({ ...request, structured_outputs: { ...options, json: null } }, null, 2);
  const schemaOffset = text.lastIndexOf("null");
  return text.slice(0, schemaOffset) + json.trim().replaceAll("\n", "\n    ") + text.slice(schemaOffset + "null".length);
}

export function formatCurlSnippet(request, baseUrl, hasKey) {
  const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const authorization = hasKey ? ` -H "Authorization: Bearer $${API_KEY_VARIABLE}"` : "";
  const url = quoteForShell(`${baseUrl}/chat/completions`);
  return `curl ${url} -H 'Content-Type: application/json'${authorization} -d ${quoteForShell(formatBody(request))}\n`;
}

export function formatPythonSnippet(request, baseUrl, hasKey) {
  const { json, ...options } = request.structured_outputs;
  const formatLiteral = (value) => (value === true ? "True" : JSON.stringify(value));
  const formatEntries = (object) => Object.entries(object).map(([name, value]) => `"${name}": ${formatLiteral(value)}`).join(", ");
  return `${hasKey ? "import os\n\n" : ""}from openai import OpenAI

SCHEMA = '''${json.trim().replaceAll("\\", "\\\\").replaceAll("'", "\\'")}'''

client = OpenAI(base_url=${formatLiteral(baseUrl)}, api_key=${hasKey ? `os.environ["${API_KEY_VARIABLE}"]` : '"unused"'})
response = client.chat.completions.create(
    model=${formatLiteral(request.model)},
    messages=[
${request.messages.map((message) => `        {${formatEntries(message)}},\n`).join("")}    ],
    temperature=${request.temperature},
    max_tokens=${request.max_tokens},
    extra_body={"structured_outputs": {"json": SCHEMA, ${formatEntries(options)}}},
)
print(response.choices[0].message.content)
print(response.choices[0].field_report)
`;
}
