// Runs before the first paint, so that a chosen theme doesn't flash.
{
  const root = document.documentElement;
  root.classList.add("has-script");
  if (localStorage.theme) root.dataset.theme = localStorage.theme;

  document.addEventListener("click", ({ target }) => {
    if (target.id !== "theme") return;
    const now = root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
    localStorage.theme = root.dataset.theme = now === "dark" ? "light" : "dark";
  });
}
