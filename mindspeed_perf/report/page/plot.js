// What the charts share. Text from the run reaches the page only through textContent and fillText.
"use strict";

const DATA = JSON.parse(document.getElementById("data").textContent);
const AXIS_HEIGHT = 22;
const DARK_THEME = matchMedia("(prefers-color-scheme: dark)");
/** For each arrow key: how far it moves to the right, and down. */
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const SUSPECTS = new Set(DATA.suspect_ranks);

const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const formatted = (value, digits = 4) =>
  value.toLocaleString("en-US", Math.abs(value) >= 10 ** digits
    ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits });
const stepsText = ([first, last]) => (first === last ? `Step ${first}` : `Steps ${first} to ${last}`);
const hostText = (host, step) => (host && step >= DATA.hosts_since_step ? `, on ${host}` : "");

/** Round values between low and high, about `count` of them. */
function ticks(low, high, count, leastGap = 0) {
  const rough = Math.max((high - low) / Math.max(count, 1), leastGap);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

function showTooltip(event, lines) {
  const tooltip = document.getElementById("tooltip");
  tooltip.hidden = !lines;
  if (!lines) return;
  tooltip.textContent = lines.filter(Boolean).join("\n");
  const beside = (at, size, room) => `${Math.max(0, at + size + 24 > room ? at - size - 12 : at + 12)}px`;
  tooltip.style.left = beside(event.clientX, tooltip.offsetWidth, innerWidth);
  tooltip.style.top = beside(event.clientY, tooltip.offsetHeight, innerHeight);
}

/**
 * A canvas that stays sharp at any width. `describe(x, y)` gives the tooltip's lines, or nothing.
 * `move(right, down)` takes the keyboard's cursor to the next value, and gives its x, y and lines.
 */
class Plot {
  constructor(canvas, { height, left, paint, describe, move }) {
    Object.assign(this, { canvas, height, left, paint, pen: canvas.getContext("2d") });
    this.bottom = height - AXIS_HEIGHT;
    canvas.style.height = `${height}px`;
    new ResizeObserver(() => this.draw()).observe(canvas);
    canvas.addEventListener("pointermove", (event) => showTooltip(event, describe(event.offsetX, event.offsetY)));
    canvas.addEventListener("pointerleave", (event) => showTooltip(event, describe(-1, -1)));
    DARK_THEME.addEventListener("change", () => this.draw());
    canvas.addEventListener("keydown", (event) => {
      if (!ARROWS[event.key] || event.shiftKey || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      const [x, y, lines] = move(...ARROWS[event.key]);
      const box = canvas.getBoundingClientRect();
      this.cursor = [x, y];
      this.draw();
      showTooltip({ clientX: box.x + x, clientY: box.y + y }, lines);
    });
    canvas.addEventListener("blur", (event) => {
      this.cursor = undefined;
      showTooltip(event, describe(-1, -1));
      this.draw();
    });
  }

  get width() {
    return Math.max(1, this.canvas.clientWidth - this.left - 8);
  }

  draw() {
    this.canvas.width = this.canvas.clientWidth * devicePixelRatio;
    this.canvas.height = this.height * devicePixelRatio;
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.pen.font = "11px system-ui, sans-serif";
    this.pen.textBaseline = "middle";
    const style = getComputedStyle(this.canvas);
    for (const name of ["ink", "quiet", "rule", "alarm", "card"]) this[name] = style.getPropertyValue(`--${name}`).trim();
    this.paint();
    if (this.cursor) this.box(this.ink, this.cursor[0] - 2, this.cursor[1] - 2, 5, 5);
  }

  box(colour, x, y, width, height) {
    this.pen.fillStyle = colour;
    this.pen.fillRect(x, y, width, height);
  }

  text(text, x, y, align, colour = this.quiet) {
    this.pen.fillStyle = colour;
    this.pen.textAlign = align;
    this.pen.fillText(text, x, y);
  }

  labelLeft(text, y) {
    this.text(text, this.left - 8, y, "right");
  }

  labelRank(stage, rank, y) {
    const [mark, colour] = SUSPECTS.has(rank) ? ["\u25b2 ", this.alarm] : ["", this.quiet];
    this.text(`${mark}Stage ${stage}, rank ${rank}`, this.left - 8, y, "right", colour);
  }

  labelBelow(text, x) {
    const half = this.pen.measureText(text).width / 2;
    this.text(text, Math.min(x, this.canvas.clientWidth - half), this.bottom + 13, "center");
  }
}
