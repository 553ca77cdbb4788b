// A streamed tool round with Vercel's AI SDK and either provider, in which the client keeps the history.
import { createAnthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { isStepCount, streamText, tool } from "ai";
import { z } from "zod";

const [model, question, weather, way] = process.argv.slice(2);
// Unlike Anthropic's own SDKs, this one wants the version in the address.
const anthropic = createAnthropic({ baseURL: `${process.env.ANTHROPIC_BASE_URL}/v1` });
// It asks for a summary only of a model that it knows to reason, or is told does.
const summaries = { forceReasoning: true, reasoningSummary: "auto" };
const settings = {
  "no store": { model: openai(model), providerOptions: { openai: { store: false } } },
  summaries: { model: openai(model), providerOptions: { openai: { store: false, ...summaries } } },
  anthropic: { model: anthropic(model) },
};

const run = streamText({
  ...settings[way],
  prompt: question,
  tools: { get_weather: tool({ inputSchema: z.object({ city: z.string() }), execute: () => weather }) },
  maxOutputTokens: 80,
  stopWhen: isStepCount(2),
  // By default an error is only logged.
  onError: ({ error }) => {
    console.error(error);
    process.exitCode = 1;
  },
});
const [first] = await run.steps;

console.log(JSON.stringify({ reasoning: first.reasoningText, text: await run.text }));
