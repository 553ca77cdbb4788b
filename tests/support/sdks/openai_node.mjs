// A streamed tool round with the OpenAI SDK, which sends the whole history back.
import OpenAI from "openai";
import { zodResponsesFunction } from "openai/helpers/zod";
import { z } from "zod";

const [model, question, weather] = process.argv.slice(2);
const client = new OpenAI();
const parameters = z.object({ city: z.enum(["Paris", "Tokyo"]) });
const tools = [zodResponsesFunction({ name: "get_weather", description: "Get the weather in a city.", parameters })];
const usual = { model, tools, max_output_tokens: 80 };

const input = [{ role: "user", content: question }];
const asked = await client.responses.stream({ ...usual, input, tool_choice: "required" }).finalResponse();
const calls = asked.output.filter((item) => item.type === "function_call");

input.push(...asked.output, ...calls.map(({ call_id }) => ({ type: "function_call_output", call_id, output: weather })));
const pieces = [];
const stream = client.responses.stream({ ...usual, input });
stream.on("response.output_text.delta", (event) => pieces.push(event.delta));
const text = (await stream.finalResponse()).output_text;

console.log(JSON.stringify({ cities: calls.map((call) => call.parsed_arguments.city), pieces, text }));
