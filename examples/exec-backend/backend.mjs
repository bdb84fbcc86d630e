// onnxruntime-web as an onnxbind backend: one JSON request a line in, one answer a line out.
import { readFile, writeFile } from "node:fs/promises";
import { createInterface } from "node:readline";
import * as ort from "onnxruntime-web";
import protobuf from "protobufjs";

// The fields of ONNX's TensorProto that the protocol uses: numbers always come in raw_data.
const TensorProto = protobuf
  .parse(
    `syntax = "proto2";
     message TensorProto {
       repeated int64 dims = 1;
       optional int32 data_type = 2;
       repeated bytes string_data = 6;
       optional bytes raw_data = 9;
     }`,
  )
  .root.lookupType("TensorProto");

const TYPES = [
  { code: 1, onnx: "float", web: "float32", array: Float32Array },
  { code: 2, onnx: "uint8", web: "uint8", array: Uint8Array },
  { code: 3, onnx: "int8", web: "int8", array: Int8Array },
  { code: 4, onnx: "uint16", web: "uint16", array: Uint16Array },
  { code: 5, onnx: "int16", web: "int16", array: Int16Array },
  { code: 6, onnx: "int32", web: "int32", array: Int32Array },
  { code: 7, onnx: "int64", web: "int64", array: BigInt64Array },
  { code: 8, onnx: "string", web: "string" },
  { code: 9, onnx: "bool", web: "bool", array: Uint8Array },
  { code: 10, onnx: "float16", web: "float16", array: Uint16Array },
  { code: 11, onnx: "double", web: "float64", array: Float64Array },
  { code: 12, onnx: "uint32", web: "uint32", array: Uint32Array },
  { code: 13, onnx: "uint64", web: "uint64", array: BigUint64Array },
  { code: 21, onnx: "uint4", web: "uint4", array: Uint8Array },
  { code: 22, onnx: "int4", web: "int4", array: Uint8Array },
];

// onnxruntime-web has one error class, so only the message tells a refusal from a failure.
const DECLINED = new RegExp(
  "(?:Could not find an implementation|Failed to find kernel|Unsupported model IR version|unsupported type" +
    "|\\S+ is not a registered|Opset \\d+ is under development).*",
);

class Unsupported extends Error {}

async function readTensor(file) {
  const proto = TensorProto.decode(await readFile(file));
  const type = TYPES.find(({ code }) => code === proto.dataType);
  const data = type.array
    ? new type.array(new Uint8Array(proto.rawData).buffer) // A copy, because the bytes are not aligned.
    : proto.stringData.map((bytes) => bytes.toString());
  return new ort.Tensor(type.web, data, proto.dims.map(Number));
}

async function writeTensor(file, { type: webType, dims, data }) {
  const type = TYPES.find(({ web }) => web === webType);
  const payload = type.array
    ? { rawData: new Uint8Array(data.buffer, data.byteOffset, data.byteLength) }
    : { stringData: data.map((text) => Buffer.from(text)) };
  await writeFile(file, TensorProto.encode({ dims, dataType: type.code, ...payload }).finish());
}

let loaded = null;

async function sessionFor({ model, model_id: id }) {
  if (loaded?.id !== id) {
    await loaded?.session.release();
    loaded = null;
    loaded = { id, session: await ort.InferenceSession.create(await readFile(model), { logSeverityLevel: 4 }) };
  }
  return loaded.session;
}

async function run(request) {
  if (request.device !== "CPU") throw new Unsupported(`it has no device ${request.device}`);
  for (const { type } of [...request.inputs, ...request.outputs]) {
    const kind = type?.match(/^\w+/)[0];
    if (kind && !TYPES.some(({ onnx }) => onnx === kind)) throw new Unsupported(`it has no ${kind} values`);
  }
  const session = await sessionFor(request);
  const feeds = Object.create(null);
  for (const { name, file } of request.inputs) feeds[name] = await readTensor(file);
  const results = await session.run(feeds);
  for (const { name, file } of request.outputs) await writeTensor(file, results[name]);
}

async function answer(request) {
  if (request.request === "hello") {
    return { status: "ok", protocol: 1, name: "onnxruntime-web", version: ort.env.versions.web };
  }
  try {
    if (request.request !== "run") throw new Unsupported(`it knows no request ${request.request}`);
    await run(request);
    return { status: "ok" };
  } catch (error) {
    if (error instanceof WebAssembly.RuntimeError) throw error; // The runtime's memory cannot be trusted now.
    const message = String(error?.message ?? error);
    const refusal = error instanceof Unsupported ? message : message.match(DECLINED)?.[0];
    return refusal ? { status: "unsupported", message: refusal } : { status: "error", message };
  }
}

ort.env.wasm.numThreads = 1;
for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(await answer(JSON.parse(line))));
}
