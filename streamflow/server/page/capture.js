// An audio worklet: the microphone as 16-bit samples at 24 kHz, in blocks of 40 ms.

const RATE = 24000;
const BLOCK = 960;

class Capture extends AudioWorkletProcessor {
  block = new Int16Array(BLOCK);
  filled = 0;
  sum = 0;
  covered = 0;

  // Some browsers give a microphone only at its own rate. Each new sample is the mean of the time that it covers.
  process([[samples = []]]) {
    for (const sample of samples) {
      for (let left = RATE; left > 0; ) {
        const share = Math.min(left, sampleRate - this.covered);
        this.sum += sample * share;
        this.covered += share;
        left -= share;
        if (this.covered === sampleRate) this.finishSample();
      }
    }
    return true;
  }

  finishSample() {
    this.block[this.filled++] = Math.max(-1, Math.min(1, this.sum / sampleRate)) * 32767;
    this.sum = this.covered = 0;
    if (this.filled === BLOCK) {
      this.port.postMessage(this.block);
      this.filled = 0;
    }
  }
}

registerProcessor("capture", Capture);
