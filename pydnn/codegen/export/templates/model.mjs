// The model "$name", exported by pydnn, for browsers, AudioWorklets and Node.js.

const { min, max } = Math;
const floordiv = (a, b) => (b ? Math.floor(a / b) : 0);
const tensor = (name, type, Type, shape, count) => ({ name, type, Type, shape, count });

const SIZES = $sizes;
const INPUTS = [$inputs
];
const OUTPUTS = [$outputs
];
const STATES = [$states
];
const STATE_OFFSETS = $state_offsets; // The last is the size of all.
const CAPACITIES = $capacities; // of the inputs and outputs
const FLUSHED = $flushed;
const DELAYS = $delays;
const SCRATCH_BYTES = $scratch_size;
const ERRORS = $errors;

const TENSORS = [...INPUTS, ...OUTPUTS];
const PAGE = 65536;
const quoted = JSON.stringify;
const has = (object, name) => Object.prototype.hasOwnProperty.call(object, name);
const described = ({ name, type, shape }) => Object.freeze({ name, type, shape: Object.freeze(shape) });

/** Load the model from a URL, bytes or a WebAssembly.Module. By default it lies beside this file. */
export async function load(source = new URL("./$name.wasm", import.meta.url)) {
  if (typeof source === "string" || source instanceof URL) source = await download(source);
  const module = source instanceof WebAssembly.Module ? source : await WebAssembly.compile(source);
  return new Model(await WebAssembly.instantiate(module));
}

/** The same from bytes or a WebAssembly.Module, for a worklet, which can neither fetch nor wait. */
export function loadSync(source) {
  const module = source instanceof WebAssembly.Module ? source : new WebAssembly.Module(source);
  return new Model(new WebAssembly.Instance(module));
}

async function download(source) {
  const files = globalThis.process?.getBuiltinModule?.("node:fs/promises"); // Node fetches no file.
  if (files && !/^(https?|data|blob):/.test(source)) {
    return files.readFile(/^file:/.test(source) ? new URL(source) : source);
  }
  const response = await fetch(source);
  if (!response.ok) throw new Error(`$${source}: status $${response.status}`);
  return response.arrayBuffer();
}

/** Throws unless `given` has arrays of the right types, under the tensors' names only. */
function check(role, tensors, given, isPartial) {
  if (typeof given !== "object" || given === null) {
    throw new TypeError(`expected an object with each $${role} by name, got $${String(given)}`);
  }
  let found = 0;
  for (let i = 0; i < tensors.length; i++) {
    if (!has(given, tensors[i].name)) continue;
    const { name, Type } = tensors[i];
    // A typed array from another realm is no instance of this one's class.
    if (given[name]?.[Symbol.toStringTag] !== Type.name) {
      throw new TypeError(`$${role} $${quoted(name)}: expected a $${Type.name}`);
    }
    found++;
  }
  let count = 0;
  for (const name in given) if (has(given, name)) count++;
  if (count > found || (found < tensors.length && !isPartial)) refuseNames(role, tensors, given);
}

function refuseNames(role, tensors, given) {
  const names = tensors.map(({ name }) => name);
  const unknown = Object.keys(given).find((name) => !names.includes(name));
  const fault = unknown === undefined
    ? `$${role} $${quoted(names.find((name) => !has(given, name)))} is missing`
    : `there is no $${role} $${quoted(unknown)}`;
  throw new TypeError(`$${fault}; expected $${quoted(names)}`);
}

/** The first tensor that has another length at these sizes. */
function misfit(tensors, given, sizes) {
  for (let i = 0; i < tensors.length; i++) {
    const { name } = tensors[i];
    if (has(given, name) && given[name].length !== tensors[i].count(sizes)) return tensors[i];
  }
}

function refuseLength(role, { name, shape, count }, given, sizes) {
  const ranges = SIZES.map((size) => `, with $${size.name} from $${size.min} to $${size.max}`).join("");
  const wanted = sizes ? `$${count(sizes)} elements` : `the shape [$${shape.join(", ")}]$${ranges}`;
  throw new RangeError(`$${role} $${quoted(name)}: expected $${wanted}, got $${given[name].length}`);
}

/** How many choices of the sizes from `first` on give the tensors' lengths. The last is left in `found`. */
function countFits(tensors, inputs, sizes, found, first) {
  if (first === SIZES.length) {
    if (misfit(tensors, inputs, sizes)) return 0;
    found.set(sizes);
    return 1;
  }
  let count = 0;
  for (sizes[first] = SIZES[first].min; sizes[first] <= SIZES[first].max; sizes[first] += SIZES[first].step) {
    count += countFits(tensors, inputs, sizes, found, first + 1);
  }
  return count;
}

/** The module's memory, and the one call that runs in it at a time. */
class Instance {
  constructor({ exports }) {
    this.exports = exports;
    this.top = exports.__heap_base.value;
    this.freeStates = [];
    this.scratch = this.allocate(SCRATCH_BYTES);
    this.at = TENSORS.map(({ Type }, i) => this.allocate(CAPACITIES[i] * Type.BYTES_PER_ELEMENT));
    this.sizes = Int32Array.from(SIZES, (size) => size.min);
    this.candidate = this.sizes.slice();
    this.hasSizes = SIZES.length === 0;
    this.views = null;
  }

  allocate(bytes) {
    const { memory } = this.exports, start = Math.ceil(this.top / 64) * 64;
    const missing = start + bytes - memory.buffer.byteLength;
    if (missing > 0) {
      memory.grow(Math.ceil(missing / PAGE));
      this.views = null; // They belong to the old buffer.
    }
    this.top = start + bytes;
    return start;
  }

  /** Find the free sizes from the inputs' lengths, unless those of the last call still fit. */
  fit(inputs) {
    if (this.hasSizes && !misfit(INPUTS, inputs, this.sizes)) return;
    if (SIZES.length === 0) refuseLength("input", misfit(INPUTS, inputs, this.sizes), inputs, this.sizes);
    const count = countFits(INPUTS, inputs, this.candidate, this.sizes, 0);
    this.hasSizes = count === 1;
    this.views = null;
    for (let i = 0; count === 0; i++) { // Blame the first that no sizes fit, beside those before it.
      if (!countFits(INPUTS.slice(0, i + 1), inputs, this.candidate, this.sizes, 0)) refuseLength("input", INPUTS[i], inputs);
    }
    if (count > 1) {
      throw new RangeError(`the lengths of $${quoted(Object.keys(inputs))} fit several sizes: export with fewer free ones`);
    }
  }

  run(state, inputs, outputs) {
    check("input", INPUTS, inputs, false);
    this.fit(inputs);
    const { at, sizes } = this;
    if (outputs !== undefined) {
      check("output", OUTPUTS, outputs, false);
      const wrong = misfit(OUTPUTS, outputs, sizes);
      if (wrong) refuseLength("output", wrong, outputs, sizes);
    }
    const views = this.views ?? this.makeViews();
    for (let i = 0; i < INPUTS.length; i++) views[i].set(inputs[INPUTS[i].name]);
    const status = this.exports.${name}_run(state, this.scratch$arguments);
    if (status) throw new Error(ERRORS[status - 1]);
    if (outputs === undefined) return this.copies(OUTPUTS, views, INPUTS.length);
    for (let i = 0; i < OUTPUTS.length; i++) outputs[OUTPUTS[i].name].set(views[INPUTS.length + i]);
    return outputs;
  }

  flush(state) {
    if (FLUSHED === null) throw new Error("only an export with --along holds frames back; see reset()");
    const at = this.at.slice(INPUTS.length), status = this.exports.${name}_flush(state, this.scratch, ...at);
    if (status) throw new Error(ERRORS[status - 1]);
    const { buffer } = this.exports.memory;
    return this.copies(FLUSHED, FLUSHED.map(({ Type, count }, i) => new Type(buffer, at[i], count([]))), 0);
  }

  makeViews() {
    const { buffer } = this.exports.memory;
    return (this.views = TENSORS.map(({ Type, count }, i) => new Type(buffer, this.at[i], count(this.sizes))));
  }

  /** `fromEntries` makes an own property of any name, also of "__proto__". */
  copies(tensors, views, first) {
    return Object.fromEntries(tensors.map(({ name }, i) => [name, views[first + i].slice()]));
  }
}

class Model {
  #instance;
  inputs = INPUTS.map(described);
  outputs = OUTPUTS.map(described);
  delay = Object.freeze(Object.fromEntries(OUTPUTS.map(({ name }, i) => [name, DELAYS[i]])));

  constructor(instance) {
    this.#instance = new Instance(instance);
  }

  stream() {
    return new Stream(this.#instance);
  }
}

class Stream {
  #instance;
  #state;

  constructor(instance) {
    this.#instance = instance;
    this.#state = instance.freeStates.pop() ?? instance.allocate(STATE_OFFSETS[STATES.length]);
    this.reset();
  }

  run(inputs, outputs) {
    return this.#instance.run(this.#open(), inputs, outputs);
  }

  flush() {
    return this.#instance.flush(this.#open());
  }

  reset() {
    this.#instance.exports.${name}_reset(this.#open());
  }

  close() {
    if (this.#state !== null) this.#instance.freeStates.push(this.#state);
    this.#state = null;
  }

  get state() {
    return this.#instance.copies(STATES, this.#views(), 0);
  }

  set state(given) {
    check("state", STATES, given, true);
    const wrong = misfit(STATES, given, []), views = this.#views();
    if (wrong) refuseLength("state", wrong, given, []);
    STATES.forEach(({ name }, i) => has(given, name) && views[i].set(given[name]));
  }

  #open() {
    if (this.#state === null) throw new Error("the stream is closed");
    return this.#state;
  }

  #views() {
    const { buffer } = this.#instance.exports.memory, start = this.#open();
    return STATES.map(({ Type, count }, i) => new Type(buffer, start + STATE_OFFSETS[i], count([])));
  }
}
