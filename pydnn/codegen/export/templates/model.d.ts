// TypeScript pairs no .d.ts file with an .mjs file, so this one names its module.
declare module "*/$name.mjs" {
  export interface Inputs {$inputs
  }

  export interface Outputs {$outputs
  }

  export interface State {$states
  }

  export interface TensorInfo {
    readonly name: string;
    readonly type: string;
    /** A size that is free stands as its formula. */
    readonly shape: readonly (number | string)[];
  }

  export interface Stream {
    /** Take one frame. With `outputs` it fills those arrays, and allocates nothing. */
    run(inputs: Inputs, outputs?: Outputs): Outputs;$flush
    reset(): void;
    /** Free its state. */
    close(): void;
    /** Copies. Setting it changes the tensors that are named. */
    get state(): State;
    set state(state: Partial<State>);
  }

  export interface Model {
    readonly inputs: readonly TensorInfo[];
    readonly outputs: readonly TensorInfo[];
    /** The frames of zeros that each output begins with. */
    readonly delay: { readonly [name in keyof Outputs]: number };
    stream(): Stream;
  }

  /** By default, from the .wasm file beside this one. */
  export function load(source?: string | URL | BufferSource | WebAssembly.Module): Promise<Model>;
  /** For an AudioWorklet, which can neither fetch nor wait. */
  export function loadSync(source: BufferSource | WebAssembly.Module): Model;
}
