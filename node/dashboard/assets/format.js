// Numbers, amounts, names and times as people read them.

const LOCALE = "en-US"; // As the node's own sentences are.
const PLACES = 18;
const COINS = new Intl.NumberFormat(LOCALE, {
  maximumFractionDigits: 4,
  maximumSignificantDigits: 3,
  roundingPriority: "morePrecision",
});
const DAY = { month: "short", day: "numeric" };
const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };

export const count = (number) => number.toLocaleString(LOCALE);
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const rounded = (number) => String(Number(number.toPrecision(3)));
export const loss = (number) => (number < 1e4 ? number.toFixed(3) : number.toExponential(2));
export const percent = (share) => `${Number((100 * share).toFixed(1))}%`;
export const change = (before, after) =>
  `${after > before ? "+" : "−"}${percent(Math.abs(after / before - 1))}`;

export const coins = (decimal) => COINS.format(Number(decimal)).replace("-", "−");

/** For a column, whose points should line up. */
export const evenCoins = (decimal) => Number(decimal).toFixed(6).replace("-", "−");

/** The sum of decimal amounts, exactly. The `_wei` fields are too large for a JSON number. */
export function total(decimals) {
  const wei = decimals.map((decimal) => {
    const [whole, fraction = ""] = decimal.split(".");
    return BigInt(whole + fraction.padEnd(PLACES, "0"));
  });
  return Number(wei.reduce((sum, each) => sum + each, 0n)) / 10 ** PLACES;
}

export const short = (name) => `${name.slice(0, 6)}…${name.slice(-4)}`;
export const taskName = (task) => task.slice(2, 10);
export const words = (code) => code.replaceAll("_", " ");
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** A local path's last part. A Hub name stays whole. */
export const fileName = (path) => (path.startsWith("/") ? path.split("/").at(-1) : path);

const at = (seconds, form) => new Date(1000 * seconds).toLocaleString(LOCALE, form);
export const clock = (seconds) => at(seconds, { ...CLOCK, second: "2-digit" });
export const date = (seconds) => at(seconds, { ...DAY, ...CLOCK });

export function duration(seconds) {
  if (seconds < 90) return `${Math.round(seconds)} s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)} min`;
  if (seconds < 48 * 3600) return `${(seconds / 3600).toFixed(1)} h`;
  return `${Math.round(seconds / 86400)} days`;
}
