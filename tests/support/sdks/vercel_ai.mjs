// A streamed tool round with Vercel's AI SDK.
import { openai } from "@ai-sdk/openai";
import { isStepCount, streamText, tool } from "ai";
import { z } from "zod";

const [model, question, weather] = process.argv.slice(2);
const cities = [];
const get_weather = tool({
  description: "Get the weather in a city.",
  inputSchema: z.object({ city: z.enum(["Paris", "Tokyo"]) }),
  execute: ({ city }) => {
    cities.push(city);
    return weather;
  },
});

const run = streamText({
  model: openai(model),
  prompt: question,
  tools: { get_weather },
  maxOutputTokens: 80,
  stopWhen: isStepCount(2),
  prepareStep: ({ stepNumber }) => (stepNumber === 0 ? { toolChoice: "required" } : {}),
  // By default an error is only logged.
  onError: ({ error }) => {
    console.error(error);
    process.exitCode = 1;
  },
});
const pieces = [];
for await (const piece of run.textStream) pieces.push(piece);

console.log(JSON.stringify({ cities, pieces, text: await run.text }));
