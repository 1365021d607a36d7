import { createDeferred } from "../promises.js";
import { CAPTURE_PROCESSOR, CAPTURE_SOURCE } from "./capture-worklet.js";

export interface CaptureOptions {
  /**
   * Default 16,000. A browser that cannot resample the microphone uses the device's rate; the MIME type of PCM has the
   * actual rate.
   */
  sampleRate?: number;
  /** Default 20. Opus packets are always 20 ms long. */
  chunkMs?: number;
  /** Merged over the defaults: one channel, with echo cancellation and noise suppression. */
  constraints?: MediaTrackConstraints;
}

export interface SampleSink {
  write(samples: Float32Array<ArrayBuffer>): void;
  end(): Promise<void>;
}

/** Streams the microphone to a sink. Resolves with a function that releases the microphone and ends the sink. */
export async function startCapture(
  options: CaptureOptions,
  createSink: (sampleRate: number) => SampleSink,
): Promise<() => Promise<void>> {
  if (!isSecureContext) throw new Error("the microphone requires a secure context (https:// or localhost)");
  const audio = { channelCount: 1, echoCancellation: true, noiseSuppression: true, ...options.constraints };
  const stream = await navigator.mediaDevices.getUserMedia({ audio });
  let source: MediaStreamAudioSourceNode | undefined;
  const release = () => {
    for (const track of stream.getTracks()) track.stop();
    void (source?.context as AudioContext | undefined)?.close();
  };
  try {
    source = openSource(stream, options.sampleRate ?? 16_000);
    const node = await createCaptureNode(source.context, options.chunkMs ?? 20);
    source.connect(node);
    return forwardSamples(node, createSink(source.context.sampleRate), release);
  } catch (error) {
    release();
    throw error;
  }
}

function openSource(stream: MediaStream, sampleRate: number): MediaStreamAudioSourceNode {
  const context = new AudioContext({ sampleRate });
  try {
    return context.createMediaStreamSource(stream);
  } catch {
    // Firefox connects a microphone only to a context at the device's sample rate.
    void context.close();
    return new AudioContext().createMediaStreamSource(stream);
  }
}

async function createCaptureNode(context: BaseAudioContext, chunkMs: number): Promise<AudioWorkletNode> {
  const url = URL.createObjectURL(new Blob([CAPTURE_SOURCE], { type: "text/javascript" }));
  await context.audioWorklet.addModule(url).finally(() => URL.revokeObjectURL(url));
  return new AudioWorkletNode(context, CAPTURE_PROCESSOR, {
    numberOfOutputs: 0,
    channelCount: 1,
    channelCountMode: "explicit",
    processorOptions: { chunkLength: Math.max(1, Math.round((context.sampleRate * chunkMs) / 1000)) },
  });
}

function forwardSamples(node: AudioWorkletNode, sink: SampleSink, release: () => void): () => Promise<void> {
  const flushed = createDeferred();
  const ended = flushed.promise.then(() => sink.end());
  node.port.onmessage = ({ data: samples }: MessageEvent<Float32Array<ArrayBuffer> | null>) => {
    if (samples) {
      sink.write(samples);
      return;
    }
    node.port.onmessage = null;
    release();
    flushed.resolve();
  };
  return () => {
    node.port.postMessage("stop");
    return ended;
  };
}
