// Two turns with Vercel's AI SDK, which sends an `item_reference` in place of the first answer.
import { openai } from "@ai-sdk/openai";
import { generateText } from "ai";

const [model, question, followUp] = process.argv.slice(2);
const usual = { model: openai(model), maxOutputTokens: 12 };

const messages = [{ role: "user", content: question }];
const first = await generateText({ ...usual, messages });
messages.push(...first.response.messages, { role: "user", content: followUp });
const second = await generateText({ ...usual, messages });

console.log(JSON.stringify({ first: first.text, second: second.text, input_tokens: second.usage.inputTokens }));
