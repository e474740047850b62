// Finds the span of each value in a JSON text.

const TOKEN_PATTERN = /[ \t\r\n]*("(?:[^"\\\0-\x1f]|\\["\\/bfnrt]|\\u[\da-fA-F]{4})*"|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?|true|false|null|[^]?)/y;

// `spans` maps a JSON pointer to [start, end]. `errorSpan` is the span of the first syntax error, if there is one.
export function findValueSpans(text) {
  const spans = new Map();
  let [token, start, end] = ["", 0, 0];
  const advanceToken = () => {
    TOKEN_PATTERN.lastIndex = end;
    token = TOKEN_PATTERN.exec(text)[1];
    [start, end] = [TOKEN_PATTERN.lastIndex - token.length, TOKEN_PATTERN.lastIndex];
  };
  const consumeToken = (pattern) => {
    if (!pattern.test(token)) throw new SyntaxError();
    const consumed = { token, end };
    advanceToken();
    return consumed;
  };
  const parseKey = () => {
    const name = JSON.parse(consumeToken(/^".*"$/s).token);
    consumeToken(/^:$/);
    return name.replaceAll("~", "~0").replaceAll("/", "~1");
  };
  const parseValue = (pointer) => {
    const valueStart = start;
    let lastToken = consumeToken(/^([[{]|".*"|-?\d.*|true|false|null)$/s);
    const closingBracket = { "[": "]", "{": "}" }[lastToken.token];
    if (closingBracket) {
      for (let index = 0; token !== closingBracket; index++) {
        if (index > 0) consumeToken(/^,$/);
        parseValue(`${pointer}/${closingBracket === "}" ? parseKey() : index}`);
      }
      lastToken = consumeToken(/./);
    }
    spans.set(pointer, [valueStart, lastToken.end]);
  };
  try {
    advanceToken();
    parseValue("");
    consumeToken(/^$/);
    return { spans };
  } catch {
    return { spans, errorSpan: [start, end] };
  }
}

export function getLineAndColumn(text, offset) {
  const lines = text.slice(0, offset).split("\n");
  return [lines.length, lines.at(-1).length + 1];
}
