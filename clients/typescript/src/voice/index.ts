export { type Call, type CallOptions, startCall } from "./call.js";
export { getChannelCount, getDurationMs } from "./format.js";
export { type Microphone, type MicrophoneOptions, startMicrophone } from "./microphone.js";
export { PcmDecoder, encodePcm, pcmMime, pcmRate } from "./pcm.js";
export { Speaker, type SpeakerOptions } from "./speaker.js";
