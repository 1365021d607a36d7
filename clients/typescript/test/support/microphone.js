export const TONE_HZ = 440;

/** Runs in the page. Replaces the microphone with a tone of `TONE_HZ`, which is silent until `setToneGain`. */
export function installToneMicrophone() {
  navigator.mediaDevices.getUserMedia = async () => {
    const context = new AudioContext();
    const [oscillator, destination] = [context.createOscillator(), context.createMediaStreamDestination()];
    window.toneGain = new GainNode(context, { gain: 0 });
    oscillator.connect(window.toneGain).connect(destination);
    oscillator.start();
    return (window.microphoneStream = destination.stream);
  };
}

export const setToneGain = (page, gain) => page.evaluate((gain) => void (window.toneGain.gain.value = gain), gain);
