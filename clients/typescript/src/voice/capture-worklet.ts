export const CAPTURE_PROCESSOR = "haip-capture";

/**
 * Runs on the audio thread and posts chunks of `chunkLength` samples. On any message it flushes, then posts null. It is
 * a string so that bundlers need no configuration for a second file.
 */
export const CAPTURE_SOURCE = `
registerProcessor("${CAPTURE_PROCESSOR}", class extends AudioWorkletProcessor {
  constructor({ processorOptions }) {
    super();
    this.chunk = new Float32Array(processorOptions.chunkLength);
    this.filled = 0;
    this.running = true;
    this.port.onmessage = () => {
      this.running = false;
      this.flush();
      this.port.postMessage(null);
    };
  }
  flush() {
    if (this.filled) this.port.postMessage(this.chunk.slice(0, this.filled));
    this.filled = 0;
  }
  process([[samples = []]]) {
    if (!this.running) return false;
    for (const sample of samples) {
      this.chunk[this.filled++] = sample;
      if (this.filled === this.chunk.length) this.flush();
    }
    return true;
  }
});`;
