import { readFileSync, readdirSync } from "node:fs";
import Ajv from "ajv";

const directory = new URL("../../../../proto/", import.meta.url);

export const readProto = (name) => JSON.parse(readFileSync(new URL(name, directory), "utf8"));
export const listVectorFiles = () => readdirSync(new URL("vectors", directory)).map((name) => `vectors/${name}`);
export const isValidFrame = new Ajv({ allowUnionTypes: true }).compile(readProto("frame.schema.json"));
