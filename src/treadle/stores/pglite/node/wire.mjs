// PostgreSQL's wire format. A message is a type byte, a length that counts itself, and a body.

export function message(type, body = "") {
  const bytes = Buffer.from(body);
  const head = Buffer.alloc(5, type);
  head.writeInt32BE(bytes.length + 4, 1);
  return Buffer.concat([head, bytes]);
}

export const typeOf = (bytes) => String.fromCharCode(bytes[0]);

export function split(bytes) {
  const messages = [];
  for (let start = 0; start < bytes.length; ) {
    messages.push(bytes.subarray(start, (start += 1 + bytes.readInt32BE(start + 1))));
  }
  return messages;
}

// Gathers a socket's chunks into messages, copying a large one only once.
export class Reader {
  #chunks = [];
  #size = 0;

  add(chunk) {
    this.#chunks.push(chunk);
    this.#size += chunk.length;
  }

  // The messages that open a connection have no type byte.
  next(typed) {
    const offset = typed ? 1 : 0;
    if (this.#size < offset + 4) return null;
    const length = offset + Math.max(4, this.#front(offset + 4).readInt32BE(offset));
    if (this.#size < length) return null;
    const bytes = this.#front(length);
    this.#chunks[0] = bytes.subarray(length);
    this.#size -= length;
    return bytes.subarray(0, length);
  }

  #front(length) {
    if (this.#chunks[0].length < length) this.#chunks = [Buffer.concat(this.#chunks)];
    return this.#chunks[0];
  }
}
