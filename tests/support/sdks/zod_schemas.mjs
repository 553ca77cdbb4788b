// Prints the JSON schemas that Zod writes for everyday types, by name.
import { z } from "zod";

const Tree = z.object({ name: z.string(), get children() { return z.array(Tree).max(2); } });
const types = {
  string: z.string().min(1).max(20).describe("A name"),
  email: z.email(),
  url: z.url(),
  uuid: z.uuid(),
  guid: z.guid(),
  cuid2: z.cuid2(),
  ulid: z.ulid(),
  nanoid: z.nanoid(),
  base64: z.base64(),
  jwt: z.jwt(),
  emoji: z.emoji(),
  hostname: z.hostname(),
  phone: z.e164(),
  ipv4: z.ipv4(),
  ipv6: z.ipv6(),
  cidr: z.cidrv4(),
  date: z.iso.date(),
  time: z.iso.time(),
  datetime: z.iso.datetime(),
  datetimeWithOffset: z.iso.datetime({ offset: true }),
  localDatetime: z.iso.datetime({ local: true }),
  duration: z.iso.duration(),
  startsWith: z.string().startsWith("ab"),
  startsAndEnds: z.string().startsWith("ab").endsWith(".txt"),
  includes: z.string().includes("a-b"),
  lowercase: z.string().lowercase(),
  regex: z.string().regex(/^[\w.-]+\/\d{2}$/),
  templateLiteral: z.templateLiteral([z.int(), "px"]),
  number: z.number().positive().lt(1.5),
  int: z.int(),
  int32: z.int32(),
  float32: z.float32(),
  float64: z.float64(),
  multiple: z.number().multipleOf(0.25).min(0).max(10),
  boolean: z.boolean().default(true),
  literal: z.literal(["a", 1, null]),
  enum: z.enum(["red", "green"]),
  nullable: z.string().nullish(),
  array: z.array(z.boolean()).nonempty(),
  tuple: z.tuple([z.string(), z.int()]),
  tupleWithRest: z.tuple([z.string()], z.boolean()),
  record: z.record(z.string(), z.number()),
  recordByEnum: z.record(z.enum(["a", "b"]), z.boolean()),
  partialRecord: z.partialRecord(z.enum(["a", "b"]), z.boolean()),
  recordByPattern: z.record(z.string().regex(/^[a-z]+$/), z.boolean()),
  recordByLength: z.record(z.string().min(1), z.boolean()),
  recordByUuid: z.record(z.uuid(), z.boolean()),
  union: z.union([z.string(), z.number()]),
  discriminated: z.discriminatedUnion("kind", [z.object({ kind: z.literal("a") }), z.object({ kind: z.literal("b") })]),
  intersection: z.intersection(z.looseObject({ a: z.boolean() }), z.looseObject({ b: z.boolean() })),
  catchall: z.object({ a: z.boolean() }).catchall(z.int()),
  never: z.never().optional(),
  any: z.any(),
  json: z.json(),
  readonly: z.array(z.string()).readonly().meta({ title: "T", examples: [["a"]], deprecated: true }),
  recursive: Tree,
};
const schemas = {};
for (const [name, type] of Object.entries(types)) {
  for (const target of ["draft-2020-12", "draft-7"]) {
    schemas[`${name} ${target}`] = z.toJSONSchema(z.object({ v: type }), { target });
  }
}
console.log(JSON.stringify(schemas));
