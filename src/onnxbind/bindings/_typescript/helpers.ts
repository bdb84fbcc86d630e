// The pieces that TypeScript bindings are made of. `bindings/_helpers.py` reads the marks.

//: model
type AnyTensor = Tensor<ArrayLike<unknown>>;
type Check<Value> = (value: Value, path: string, problems: string[]) => void;

interface ElementType {
  readonly name: string;
  readonly ort: Ort.Tensor.Type;
  readonly array: new (length: number) => ArrayLike<unknown>;
  readonly check?: Check<AnyTensor>;
  /** Gives other data that it takes as an `array`. */
  readonly view?: (data: unknown) => unknown;
}

interface Type {
  readonly text: string;
  readonly check: Check<unknown>;
  readonly isOptional?: boolean;
}

interface TensorType extends Type {
  readonly element: ElementType;
  readonly shape: readonly (number | string)[] | undefined;
}

function refuse(problems: readonly string[]): void {
  const count = problems.length > 1 ? [`${problems.length} problems:`] : [];
  if (problems.length) throw new TypeError(count.concat(problems).join("\n  "));
}

/** The inputs of a call that fits `types`. Any other call is an error. */
function checked<Given extends object>(
  inputs: Given,
  types: Record<string, Type>,
): Given {
  const given = Object.assign(Object.create(null), inputs);
  const problems: string[] = [];
  for (const [name, { text, check, isOptional }] of Object.entries(types)) {
    const missing = "got nothing; this input is missing";
    if (given[name] != null) check(given[name], name, problems);
    else if (!isOptional)
      problems.push(`${name}: expected ${text}, ${missing}`);
  }
  for (const name in given) {
    if (Object.prototype.hasOwnProperty.call(types, name)) continue;
    const names = Object.keys(types).map((known) => `'${known}'`);
    const more = names.length > 8 ? ` and ${names.length - 8} more` : "";
    const listed = (names.slice(0, 8).join(", ") || "none") + more;
    const expected = `expected one of the inputs (${listed})`;
    problems.push(`${name}: ${expected}, got an unknown name`);
  }
  refuse(problems);
  return given;
}

function typeText(name: string, shape: readonly (number | string)[]): string {
  return shape.length ? `${name}[${shape}]` : name;
}

function tensorType(
  element: ElementType,
  text: string,
  shape?: readonly (number | string)[],
): TensorType {
  const check: Check<unknown> = (value, path, problems) => {
    const { data, dims, type } = Object(value);
    const unfit = (rest: string) => void problems.push(`${path}: ${rest}`);
    if (!Array.isArray(dims) || !dims.every(isSize)) {
      const got = Array.isArray(dims) ? `[${dims.join(", ")}]` : typeof dims;
      const expected = "a shape that is a list of sizes, each 0 or more";
      return unfit(`expected ${expected}, got ${got}`);
    }
    const misfit = (name: string, note: string) =>
      unfit(`expected ${text}, got ${typeText(name, dims)}; ${note}`);
    if (!((element.view?.(data) ?? data) instanceof element.array)) {
      return misfit(nameOf(data), `its data must be ${element.array.name}`);
    }
    if (type !== undefined && type !== element.ort) {
      return misfit(type, `its type must be ${element.ort}`);
    }
    const count = dims.reduce((product, size) => product * size, 1);
    if (data.length !== count) {
      const expected = `the ${count} items of shape [${dims.join(", ")}]`;
      return unfit(`expected ${expected}, got data of shape [${data.length}]`);
    }
    const note = shape && shapeNote(shape, dims);
    if (note) misfit(element.name, note);
    element.check?.({ data, dims }, path, problems);
  };
  return { text, element, shape, check };
}

function isSize(size: unknown): boolean {
  return Number.isSafeInteger(size) && (size as number) >= 0;
}

/** What ONNX calls the elements of a typed array. */
function nameOf(data: unknown): string {
  const name = Object.prototype.toString.call(data).slice(8, -1);
  if (name === "Float32Array") return "float";
  if (name === "Float64Array") return "double";
  return name.replace(/^(?:Big)?(.+)Array$/, "$1").toLowerCase();
}

function shapeNote(shape: readonly (number | string)[], dims: number[]) {
  if (dims.length !== shape.length) {
    return `the rank must be ${shape.length}, not ${dims.length}`;
  }
  const notes = [];
  for (const [axis, size] of shape.entries()) {
    if (typeof size === "string" || size === dims[axis]) continue;
    notes.push(`axis ${axis} must have size ${size}`);
  }
  return notes.join(", ");
}

async function runTensors<Name extends string>(
  { ort, session }: { ort: Runtime; session: Ort.InferenceSession },
  tensors: object,
  inputs: Record<string, TensorType>,
  outputs: Record<Name, TensorType>,
  options: Ort.InferenceSession.RunOptions,
): Promise<Record<Name, AnyTensor>> {
  const feeds = Object.create(null);
  for (const [name, { element }] of Object.entries(inputs)) {
    const { data, dims } = (tensors as Record<string, Ort.Tensor>)[name]!;
    const feed = new ort.Tensor(element.ort, data, dims);
    // onnxruntime-node 1.31 cannot read the view that a Tensor would give it.
    if (element.view)
      Object.defineProperty(feed, "data", { value: element.view(data) });
    feeds[name] = feed;
  }
  const names = Object.keys(outputs) as Name[];
  const fetched = await session.run(feeds, names, options);
  const results = {} as Record<Name, AnyTensor>;
  for (const name of names) {
    const { data, dims } = fetched[name]!;
    results[name] = { data, dims };
  }
  return results;
}

function breaking(path: string, change: string): string {
  const expected = "the signature that was bound";
  return `${path}: expected ${expected}, got a breaking change; ${change}`;
}

/** How a file's inputs or outputs differ from those that were bound. */
function changes(
  side: "input" | "output",
  bound: Record<string, TensorType>,
  found: readonly Ort.InferenceSession.ValueMetadata[],
): string[] {
  const problems = [];
  const left = new Map(found.map((value) => [value.name, value]));
  for (const [name, type] of Object.entries(bound)) {
    const value = left.get(name);
    left.delete(name);
    const change = value ? changeOf(type, value, side) : "was removed";
    if (change) problems.push(breaking(name, `${side} '${name}' ${change}`));
  }
  for (const name of side === "input" ? left.keys() : []) {
    problems.push(breaking(name, `input '${name}' was added, and must be fed`));
  }
  return problems;
}

function changeOf(
  { text, element, shape }: TensorType,
  value: Ort.InferenceSession.ValueMetadata,
  side: "input" | "output",
): string | undefined {
  if (!value.isTensor) return "is no tensor; load the .tensors.onnx file";
  // onnxruntime-web gives a size without a name as 2 ** 32 - 1.
  const sizes = value.shape.map((size) => (size === 2 ** 32 - 1 ? "" : size));
  const fits = (size: number | string, axis: number) =>
    typeof size === "string" ||
    size === shape?.[axis] ||
    (side === "output" && typeof shape?.[axis] === "string");
  // An unknown rank is given as no sizes.
  const isFree = !sizes.length || (side === "output" && !shape);
  const isAlike = sizes.length === shape?.length && sizes.every(fits);
  if (value.type === element.ort && (isFree || isAlike)) return undefined;
  const name = value.type
    .replace("float32", "float")
    .replace("float64", "double");
  const dims = sizes.map((size) => (size === "" ? "?" : size));
  return `was ${text}, and is now ${typeText(name, dims)}`;
}

//: tensor
function tensor(element: ElementType, ...shape: (number | string)[]) {
  return tensorType(element, typeText(element.name, shape), shape);
}

//: opened
declare const process: { getBuiltinModule?(name: string): unknown } | undefined;
declare function fetch(url: string): Promise<{
  ok: boolean;
  status: number;
  arrayBuffer(): Promise<ArrayBuffer>;
}>;

/** A model's bytes, and what to load: a path finds its external data. */
async function opened(source: Source): Promise<[Uint8Array, Source]> {
  if (source instanceof Uint8Array) return [source, source];
  if (typeof source !== "string") return [new Uint8Array(source), source];
  const node = typeof process === "object" ? process : undefined;
  const files = node?.getBuiltinModule?.("node:fs") as
    { readFileSync(path: string): Uint8Array } | undefined;
  if (files) return [files.readFileSync(source), source];
  const response = await fetch(source);
  if (!response.ok) throw new Error(`${source}: HTTP ${response.status}`);
  return opened(await response.arrayBuffer());
}

/** The fields of a protobuf message that have this number, and hold bytes. */
function fields(message: Uint8Array, number: number): Uint8Array[] {
  let at = 0;
  const varint = (): number => {
    let value = 0;
    for (let scale = 1, byte = 128; byte > 127; scale *= 128) {
      byte = message[at++] ?? 0;
      value += (byte & 127) * scale;
    }
    return value;
  };
  const found = [];
  while (at < message.length) {
    const tag = varint();
    const length = varint();
    if (tag === number * 8 + 2) found.push(message.subarray(at, at + length));
    if (tag % 8 === 2) at += length;
  }
  return found;
}

/** The runtime hides a model's metadata, so its FNV-1a hash is looked for. */
function changedMetadata(file: Uint8Array, digest: number): string[] {
  const mix = (hash: number, byte: number) => Math.imul(hash ^ byte, 0x1000193);
  const texts = fields(file, 14).flatMap((entry) => fields(entry, 2));
  if (texts.some((text) => text.reduce(mix, 0x811c9dc5) >>> 0 === digest)) {
    return [];
  }
  const change = "the file states other labels, columns or constraints";
  return [breaking("onnxbind.constraints", change)];
}

//: shown
function shown(item: unknown): string {
  if (typeof item !== "string") return String(item);
  const json = JSON.stringify(item.slice(0, 60));
  const inner = json.slice(1, -1).replace(/\\"/g, '"');
  const text = inner.includes("'") ? json : `'${inner}'`;
  return text.length > 50 ? `${text.slice(0, 47)}...` : text;
}

//: shownNumber
/** The shortest text that gives a number back, as numpy writes it. */
function shownNumber(
  number: number,
  round: (x: number) => number,
  limit: number,
) {
  if (Number.isNaN(number)) return "nan";
  if (!Number.isFinite(number)) return number < 0 ? "-inf" : "inf";
  if (Object.is(number, -0)) return "-0.0";
  let digits = 1;
  while (round(Number(number.toPrecision(digits))) !== number) digits++;
  const near = Number(number.toPrecision(digits));
  if (number !== 0 && (Math.abs(number) < 1e-4 || Math.abs(number) >= limit)) {
    return near.toExponential().replace(/(?<=e.)(?=.$)/, "0");
  }
  return Number.isInteger(near) ? near.toFixed(1) : String(near);
}

//: shownFloat < shownNumber
const shownFloat = (item: number) => shownNumber(item, Math.fround, 1e6);

//: shownDouble < shownNumber
const shownDouble = (item: number) => shownNumber(item, Number, 1e16);

//: each
/** A check of each element, which names the first one that fails. */
function each<Item>(
  expected: string,
  allows: (item: Item, index: number, dims: readonly number[]) => boolean,
  show: (item: Item) => string,
  note: (item: Item) => string = () => "",
): Check<AnyTensor> {
  return ({ data, dims }, path, problems) => {
    const items = data as ArrayLike<Item>;
    let first = 0;
    let count = 0;
    for (let index = 0; index < items.length; index++) {
      if (!allows(items[index]!, index, dims) && count++ === 0) first = index;
    }
    if (count === 0) return;
    const item = items[first]!;
    const place = [];
    for (const size of [...dims].reverse()) {
      place.unshift(first % size);
      first = Math.floor(first / size);
    }
    const where = dims.length ? `${path}[${place.join(", ")}]` : path;
    const more = count > 1 ? ` (and ${count - 1} more)` : "";
    const got = show(item) + more + note(item);
    problems.push(`${where}: expected ${expected}, got ${got}`);
  };
}

//: element
function element(
  name: string,
  ort: Ort.Tensor.Type,
  array: ElementType["array"],
): ElementType {
  return { name, ort, array };
}

//: FLOAT < element
const FLOAT = element("float", "float32", Float32Array);

//: DOUBLE < element
const DOUBLE = element("double", "float64", Float64Array);

//: INT8 < element
const INT8 = element("int8", "int8", Int8Array);

//: INT16 < element
const INT16 = element("int16", "int16", Int16Array);

//: INT32 < element
const INT32 = element("int32", "int32", Int32Array);

//: INT64 < element
const INT64 = element("int64", "int64", BigInt64Array);

//: UINT8 < element
const UINT8 = element("uint8", "uint8", Uint8Array);

//: UINT16 < element
const UINT16 = element("uint16", "uint16", Uint16Array);

//: UINT32 < element
const UINT32 = element("uint32", "uint32", Uint32Array);

//: UINT64 < element
const UINT64 = element("uint64", "uint64", BigUint64Array);

//: BOOL < element
const BOOL = element("bool", "bool", Uint8Array);

//: STRING < element
const STRING = element("string", "string", Array);

//: BOOL_INPUT < BOOL each
const BOOL_INPUT: ElementType = {
  ...BOOL,
  check: each("0 or 1", (item: number) => item < 2, String),
};

//: STRING_INPUT < STRING each shown
/** The runtime would cut a text at a NUL, and change a lone surrogate. */
const STRING_INPUT: ElementType = {
  ...STRING,
  check: each(
    "a text without a NUL or a lone surrogate",
    (item) => typeof item === "string" && !/[\0\p{Cs}]/u.test(item),
    shown,
  ),
};

//: FLOAT16 < element
const FLOAT16: ElementType = {
  ...element("float16", "float16", Uint16Array),
  view: bitsOf,
};

function bitsOf(data: unknown): unknown {
  if (nameOf(data) !== "float16") return data;
  const { buffer, byteOffset, length } = data as Uint16Array;
  return new Uint16Array(buffer, byteOffset, length);
}

/** The numbers in float16 data, with or without `Float16Array`. */
export function fromFloat16(data: Float16Data): Float32Array {
  return Float32Array.from(bitsOf(data) as Uint16Array, (bits) => {
    const sign = bits & 0x8000 ? -1 : 1;
    const exponent = (bits >> 10) & 31;
    const fraction = bits & 1023;
    if (exponent === 31) return fraction ? NaN : sign * Infinity;
    if (exponent === 0) return sign * fraction * 2 ** -24;
    return sign * (1024 + fraction) * 2 ** (exponent - 25);
  });
}

/** Numbers as float16 data. Each is rounded to the nearest, and ties to even. */
export function toFloat16(numbers: ArrayLike<number>): Float16Data {
  return Uint16Array.from(numbers, (number) => {
    if (Number.isNaN(number)) return 0x7e00;
    const sign = number < 0 || Object.is(number, -0) ? 0x8000 : 0;
    const size = Math.min(Math.abs(number), 65536);
    const exponent = Math.max(Math.floor(Math.log2(size)), -14);
    const steps = size * 2 ** (10 - exponent);
    const nearest = Math.round(steps) - Number(steps % 2 === 0.5);
    return sign | ((exponent + 14) * 1024 + nearest);
  });
}

//: asNumbers < FLOAT16
function asNumbers(check: Check<AnyTensor>): Check<AnyTensor> {
  return ({ data, dims }, path, problems) =>
    check({ data: fromFloat16(data as Float16Data), dims }, path, problems);
}

//: constrained
/** The constraints are checked once the value has the right type. */
function constrained(type: TensorType, ...checks: Check<AnyTensor>[]) {
  const check: Check<unknown> = (value, path, problems) => {
    const known = problems.length;
    type.check(value, path, problems);
    if (problems.length > known) return;
    for (const next of checks) next(value as AnyTensor, path, problems);
  };
  return { ...type, check };
}

//: sized
function sized(
  expected: string,
  axis: number,
  low: number,
  high: number,
  step: number,
): Check<AnyTensor> {
  return ({ dims }, path, problems) => {
    const size = dims[axis];
    if (size === undefined) return;
    if (low <= size && size <= high && size % step === 0) return;
    const start = `expected ${expected}, got`;
    if (problems.some((problem) => problem.includes(start))) return;
    problems.push(`${path}: ${start} ${size} on axis ${axis}`);
  };
}

//: within < each
function within<Item extends number | bigint>(
  expected: string,
  low: number | bigint,
  high: number | bigint,
  show: (item: Item) => string,
): Check<AnyTensor> {
  return each(expected, (item) => low <= item && item <= high, show);
}

//: oneOf < each
function oneOf<Item>(
  expected: string,
  categories: readonly Item[],
  show: (item: Item) => string,
): Check<AnyTensor> {
  const known = new Set(categories);
  const spelling = (item: Item) => String(item).trim().toLowerCase();
  const hint = (item: Item) => {
    const near = categories.find((other) => spelling(other) === spelling(item));
    return near === undefined ? "" : `; did you mean ${show(near)}?`;
  };
  return each(expected, (item) => known.has(item), show, hint);
}

//: inColumn < each
/** An encoder rounds a column of floats, and NaN may be imputed. */
function inColumn<Item>(
  expected: string,
  column: number,
  categories: readonly Item[],
  show: (item: Item) => string,
): Check<AnyTensor> {
  const known = new Set<unknown>([...categories, NaN]);
  const allows = (item: Item, index: number, dims: readonly number[]) => {
    if (index % dims[dims.length - 1]! !== column) return true;
    if (typeof item !== "number") return known.has(item);
    return known.has(Math.floor(item)) || known.has(Math.ceil(item));
  };
  return each(expected, allows, show);
}

//: optional
function optional(type: Type): Type {
  return { ...type, isOptional: true };
}

//: sequence
function sequence(text: string, item: Type): Type {
  const check: Check<unknown> = (value, path, problems) => {
    if (!Array.isArray(value)) {
      problems.push(`${path}: expected ${text}, got ${nameOf(value)}`);
      return;
    }
    for (const [index, each] of value.entries()) {
      item.check(each, `${path}[${index}]`, problems);
    }
  };
  return { text, check };
}

//: blank
function blank({ array }: ElementType, length: number): unknown[] {
  const data = new array(length) as unknown[];
  return Array.isArray(data) ? data.fill("") : data;
}

//: map < blank shown
/** `item` as a tensor of rank 0, unless that would change it. */
function scalar(item: unknown, element: ElementType): AnyTensor | undefined {
  const data = blank(element, 1);
  if (typeof item !== typeof data[0]) return undefined;
  data[0] = item;
  const isFloat = element.ort.startsWith("float");
  const isKept = isFloat
    ? Number.isFinite(data[0]) === Number.isFinite(item)
    : data[0] === item;
  return isKept ? { data, dims: [] } : undefined;
}

function map(text: string, keyType: ElementType, type: TensorType): Type {
  const check: Check<unknown> = (value, path, problems) => {
    const unfit = (place: string, expected: string, got: unknown) => {
      const actual = Object(got) === got ? nameOf(got) : shown(got);
      problems.push(`${place}: expected ${expected}, got ${actual}`);
    };
    if (!(value instanceof Map)) return unfit(path, text, value);
    for (const [key, item] of value) {
      const place = `${path}[${shown(key)}]`;
      const keyTensor = scalar(key, keyType);
      if (keyTensor) keyType.check?.(keyTensor, place, problems);
      else unfit(place, `a key of type ${keyType.name}`, key);
      const itemTensor = scalar(item, type.element);
      if (itemTensor) type.check(itemTensor, place, problems);
      else unfit(place, type.element.name, item);
    }
  };
  return { text, check };
}

//: vector < blank
function vector(items: readonly unknown[], element: ElementType): AnyTensor {
  const data = blank(element, items.length);
  items.forEach((item, index) => (data[index] = item));
  return { data, dims: [items.length] };
}

//: listOf
function listOf<Value>(value: Value | undefined): Value[] {
  return value == null ? [] : [value];
}

//: presence
function presence(value: unknown): AnyTensor {
  return { data: Uint8Array.of(Number(value != null)), dims: [1] };
}

//: stacked < blank
/** An optional tensor along a new first axis, which is empty if it's absent. */
function stacked(
  value: AnyTensor | undefined,
  element: ElementType,
  ...absentDims: number[]
): AnyTensor {
  if (value) return { data: value.data, dims: [1, ...value.dims] };
  return { data: blank(element, 0), dims: [0, ...absentDims] };
}

//: joined
function joined(items: readonly AnyTensor[], element: ElementType): AnyTensor {
  const length = items.reduce((sum, { data }) => sum + data.length, 0);
  if (element.ort === "string") {
    return { data: items.flatMap(({ data }) => data), dims: [length] };
  }
  const all = new element.array(length) as Uint8Array;
  let at = 0;
  for (const { data } of items) {
    all.set((element.view?.(data) ?? data) as Uint8Array, at);
    at += data.length;
  }
  return { data: all, dims: [length] };
}

//: shapesOf
/** A row for each item: its shape, filled up with -1. */
function shapesOf(items: readonly AnyTensor[]): AnyTensor {
  const width = items.reduce(
    (most, { dims }) => Math.max(most, dims.length),
    1,
  );
  const data = new BigInt64Array(items.length * width).fill(-1n);
  items.forEach(({ dims }, row) => data.set(dims.map(BigInt), row * width));
  return { data, dims: [items.length, width] };
}

//: Maps
type Maps = readonly ReadonlyMap<unknown, unknown>[];

//: keysOf < Maps vector
function keysOf(maps: Maps, element: ElementType): AnyTensor {
  const keys = maps.flatMap((each) => [...each.keys()]);
  return vector(keys, element);
}

//: valuesOf < Maps vector
function valuesOf(maps: Maps, element: ElementType): AnyTensor {
  const values = maps.flatMap((each) => [...each.values()]);
  return vector(values, element);
}

//: countsOf < Maps
function countsOf(maps: Maps): AnyTensor {
  const data = BigInt64Array.from(maps, ({ size }) => BigInt(size));
  return { data, dims: [maps.length] };
}

//: ifPresent
function ifPresent<Value>(flag: AnyTensor, value: Value): Value | undefined {
  return flag.data[0] ? value : undefined;
}

//: unstacked
function unstacked({ data, dims }: AnyTensor): AnyTensor | undefined {
  return dims[0] ? { data, dims: dims.slice(1) } : undefined;
}

//: split
/** The items of a sequence. A row of `shapes` is filled up with -1. */
function split(values: AnyTensor, shapes: AnyTensor): AnyTensor[] {
  const [count = 0, width = 0] = shapes.dims;
  const sizes = Array.from(shapes.data, Number);
  let at = 0;
  return Array.from({ length: count }, (_, row) => {
    const padded = sizes.slice(row * width, (row + 1) * width);
    const dims = padded.filter((size) => size >= 0);
    const start = at;
    at += dims.reduce((product, size) => product * size, 1);
    return { data: (values.data as unknown[]).slice(start, at), dims };
  });
}

//: onlyItem < split
function onlyItem(values: AnyTensor, shapes: AnyTensor): AnyTensor | undefined {
  return split(values, shapes)[0];
}

//: mapOf
function mapOf(
  keys: AnyTensor,
  values: AnyTensor,
  at = 0,
  end = keys.data.length,
) {
  const found = new Map<unknown, unknown>();
  for (; at < end; at++) found.set(keys.data[at], values.data[at]);
  return found;
}

//: mapsOf < mapOf
function mapsOf(keys: AnyTensor, values: AnyTensor, counts: AnyTensor) {
  let at = 0;
  const next = (count: unknown) =>
    mapOf(keys, values, at, (at += Number(count)));
  return Array.from(counts.data, next);
}

//: zipped
/** A map for each row of a matrix, with a key for each column. */
function zipped<Key>({ data }: AnyTensor, keys: readonly Key[]) {
  const maps = [];
  for (let at = 0; at < data.length;) {
    const row = new Map<Key, unknown>();
    for (const key of keys) row.set(key, data[at++]);
    maps.push(row);
  }
  return maps;
}

//: stream
type Values = Readonly<Record<string, unknown>>;

/** How a state starts, and the checks of its sizes against a step's inputs. */
interface Layout {
  readonly first: (inputs: Values, name: string) => unknown;
  readonly ties: readonly ((
    inputs: Values,
    name: string,
    held: unknown,
  ) => void)[];
}

function dimsOf(value: unknown): readonly number[] {
  return (value as Partial<AnyTensor> | undefined)?.dims ?? [];
}

/** The state for a step: what is held, and a first value for the rest. */
function completed(state: Values, inputs: Values): Values {
  const held = Object.assign(Object.create(null), state);
  for (const [name, [, { first, ties }]] of Object.entries(STATE)) {
    held[name] ??= first(inputs, name);
    for (const tie of ties) tie(inputs, name, held[name]);
  }
  return held;
}

//: following < stream
/** The next state. A call must keep each size that the stream chose. */
function following(state: Values, held: Values, outputs: Values): Values {
  const next = Object.entries(STATE).map(([name, [output]]) => {
    const chosen = held[name] === state[name] ? [] : dimsOf(held[name]);
    for (const [axis, size] of dimsOf(outputs[output]).entries()) {
      if (!chosen[axis] || chosen[axis] === size) continue;
      const expected = `a size on axis ${axis} that the call keeps`;
      const got = `${chosen[axis]}, which became ${size}`;
      const note = `assign stream.state['${name}'] with the size that the model needs`;
      refuse([`${name}: expected ${expected}, got ${got}; ${note}`]);
    }
    return [name, outputs[output]];
  });
  return Object.fromEntries(next);
}

//: cacheSwitch < stream
function cacheSwitch(state: Values): Tensor<Uint8Array> {
  const isFilled = (name: string) =>
    state[name] && !dimsOf(state[name]).includes(0);
  return {
    data: Uint8Array.of(Number(Object.keys(STATE).every(isFilled))),
    dims: [1],
  };
}

/** The next state. With a cache, the model returns an empty one for its encoder. */
function followingCache(held: Values, outputs: Values): Values {
  const next = Object.entries(STATE).map(([name, [output]]) => {
    const isEmpty = dimsOf(outputs[output]).includes(0);
    return [name, isEmpty ? held[name] : outputs[output]];
  });
  return Object.fromEntries(next);
}

//: zeros < stream blank
type Size = (inputs: Values) => number;

function zeros(element: ElementType, ...sizes: (number | Size)[]) {
  return (inputs: Values): AnyTensor => {
    const dims = sizes.map((size) =>
      typeof size === "number" ? size : size(inputs),
    );
    const length = dims.reduce((product, size) => product * size, 1);
    return { data: blank(element, length), dims };
  };
}

//: fed < zeros
function fed(name: string, axis: number): Size {
  return (inputs) => dimsOf(inputs[name])[axis] ?? 1;
}

//: scaled < zeros
/** A multiple of the largest size, as an input of size 1 is broadcast. */
function scaled(factor: number, ...sizes: Size[]): Size {
  return (inputs) => factor * Math.max(...sizes.map((size) => size(inputs)));
}

//: untold < stream
function untold(cause: string) {
  return (_: Values, name: string) => {
    const note = `${cause}; assign stream.state['${name}']`;
    refuse([`${name}: expected a first state, got none; ${note}`]);
  };
}

//: tie < stream
/** The runtime would broadcast a state of one row over a larger batch. */
function tie(axis: number, input: string, inputAxis: number, dim?: string) {
  return (inputs: Values, name: string, held: unknown) => {
    const kept = dimsOf(held)[axis];
    const given = dimsOf(inputs[input])[inputAxis];
    if (kept === undefined || kept === given) return;
    const expected = dim ? `size, ${kept}` : `${kept} rows`;
    const got = `${given}; reset the stream, or give ${name} that size`;
    refuse([`${dim ?? input}: expected the state's ${expected}, got ${got}`]);
  };
}
