// Hangs up on a background response with the OpenAI SDK, and asks for the rest.
import OpenAI from "openai";

const [model, input] = process.argv.slice(2);
const client = new OpenAI();

const events = [];
const request = { model, input, max_output_tokens: 24, background: true, stream: true };
for await (const event of await client.responses.create(request)) {
  events.push(event);
  if (event.type === "response.output_text.delta") break;
}

const rest = client.responses.stream({ response_id: events[0].response.id, starting_after: events.at(-1).sequence_number });
for await (const event of rest) events.push(event);

const pieces = events.filter((event) => event.type === "response.output_text.delta").map((event) => event.delta);
const text = (await rest.finalResponse()).output_text;
console.log(JSON.stringify({ numbers: events.map((event) => event.sequence_number), pieces, text }));
