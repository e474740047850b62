// The `openai` package for Node, against the server whose URL and key are the arguments.

import assert from "node:assert/strict";
import OpenAI from "openai";
import { zodFunction, zodResponseFormat, zodTextFormat } from "openai/helpers/zod";
import { z } from "zod";

const [baseURL, apiKey] = process.argv.slice(2);
const client = new OpenAI({ baseURL, apiKey, maxRetries: 0 });
const Answer = z.object({ kind: z.literal("answer"), capital: z.enum(["Tokyo", "Paris", "Rome"]) });
const expected = { kind: "answer", capital: "Paris" };
const greedyParams = { model: "local", temperature: 0 };
const messages = [{ role: "user", content: "What is the capital of France?" }];

const chatRequest = { ...greedyParams, messages, response_format: zodResponseFormat(Answer, "answer") };
for (const pendingResponse of [client.chat.completions.parse(chatRequest), client.chat.completions.stream(chatRequest).finalChatCompletion()]) {
  assert.deepEqual((await pendingResponse).choices[0].message.parsed, expected);
}

const tools = [zodFunction({ name: "answer", parameters: Answer })];
const toolRequest = { ...greedyParams, messages, tools, tool_choice: "required", parallel_tool_calls: false };
const { message } = (await client.chat.completions.stream(toolRequest).finalChatCompletion()).choices[0];
Answer.parse(message.tool_calls[0].function.parsed_arguments);
const toolResult = { role: "tool", tool_call_id: message.tool_calls[0].id, content: "Correct." };
const followUp = await client.chat.completions.parse({ ...chatRequest, messages: [...messages, message, toolResult] });
Answer.parse(followUp.choices[0].message.parsed);

const responsesRequest = { ...greedyParams, input: messages, text: { format: zodTextFormat(Answer, "answer") } };
for (const pendingResponse of [client.responses.parse(responsesRequest), client.responses.stream(responsesRequest).finalResponse()]) {
  assert.deepEqual((await pendingResponse).output_parsed, expected);
}
