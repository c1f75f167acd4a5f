// Reading and writing the state of a training step, which is a safetensors file.

const TYPES = { F32: ["float32", Float32Array], I64: ["int64", BigInt64Array] };

/** The tensors by name, and onnxgrad's notes, such as `learning_rate`. */
export function parseState(buffer) {
  const start = 8 + Number(new DataView(buffer).getBigUint64(0, true));
  const { __metadata__, ...entries } = JSON.parse(new TextDecoder().decode(buffer.slice(8, start)));
  const tensors = {};
  for (const [name, { dtype, shape, data_offsets: [from, to] }] of Object.entries(entries)) {
    const [type, Numbers] = TYPES[dtype];
    tensors[name] = new ort.Tensor(type, new Numbers(buffer.slice(start + from, start + to)), shape);
  }
  return { tensors, notes: JSON.parse(__metadata__["onnxgrad.train"]) };
}

/** A file that `og.train.Trainer` opens. */
export function stateFile({ tensors, notes }) {
  // The checksum is that of the old numbers, and a state needs none.
  const header = { __metadata__: { "onnxgrad.train": JSON.stringify({ ...notes, crc32: undefined }) } };
  let offset = 0;
  for (const [name, { type, dims, data }] of Object.entries(tensors)) {
    const dtype = Object.keys(TYPES).find((key) => TYPES[key][0] === type);
    header[name] = { dtype, shape: dims, data_offsets: [offset, (offset += data.byteLength)] };
  }
  const text = new TextEncoder().encode(JSON.stringify(header));
  const length = new DataView(new ArrayBuffer(8));
  length.setBigUint64(0, BigInt(text.length), true);
  return new Blob([length, text, ...Object.values(tensors).map(({ data }) => data)]);
}
