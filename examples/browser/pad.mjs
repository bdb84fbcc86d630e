// The pad that a digit is drawn on.

const canvas = document.getElementById("pad");
const pen = canvas.getContext("2d", { willReadFrequently: true });
Object.assign(pen, { lineWidth: 26, lineCap: "round", lineJoin: "round", strokeStyle: "white" });
let shown = null;

function drawTo(event) {
  pen.lineTo(event.offsetX, event.offsetY);
  pen.stroke();
}

canvas.onpointerdown = (event) => {
  if (shown) clear();
  canvas.setPointerCapture(event.pointerId);
  pen.beginPath();
  pen.moveTo(event.offsetX, event.offsetY + 0.1); // A line of no length would leave no dot.
  drawTo(event);
};
canvas.onpointermove = (event) => {
  if (canvas.hasPointerCapture(event.pointerId)) drawTo(event);
};

export function clear() {
  shown = null;
  pen.clearRect(0, 0, canvas.width, canvas.height);
}

/** Shows 8x8 shares of ink in place of a drawing. */
export function show(image) {
  clear();
  shown = image;
  const cell = canvas.width / 8;
  for (const [at, ink] of image.entries()) {
    pen.fillStyle = `rgb(255 255 255 / ${ink})`;
    pen.fillRect((at % 8) * cell, Math.floor(at / 8) * cell, cell, cell);
  }
}

/** The drawing as 8x8 shares of ink, framed as the data set's digits are: full height, and centred. */
export function drawing() {
  if (shown) return shown;
  const { data: pixels, width, height } = pen.getImageData(0, 0, canvas.width, canvas.height);
  const dots = [];
  for (let at = 0; at < width * height; at++) {
    if (pixels[4 * at + 3] > 127) dots.push({ x: at % width, y: Math.floor(at / width) });
  }
  if (dots.length === 0) return null;

  const top = dots[0].y;
  const bottom = dots.at(-1).y + 1;
  const left = dots.reduce((least, { x }) => Math.min(least, x), width);
  const right = dots.reduce((most, { x }) => Math.max(most, x + 1), 0);
  const cellHeight = Math.max(bottom - top, 8) / 8;
  const cellWidth = Math.max(cellHeight, (right - left) / 6);
  const image = new Float32Array(64);
  for (const { x, y } of dots) {
    const row = Math.floor((y - top) / cellHeight);
    const column = Math.floor(4 + (x - (left + right) / 2) / cellWidth);
    image[8 * row + column]++;
  }
  const most = Math.max(...image);
  return image.map((count) => count / most);
}
