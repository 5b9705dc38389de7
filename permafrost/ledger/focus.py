"""The bill in the columns of FOCUS 1.2, the FinOps Foundation's format for cost and usage."""

from collections.abc import Mapping
from datetime import UTC, date, datetime, tzinfo
from typing import Any

from permafrost.tenants import periods

BY = "day,upstream,model,payer,team,developer,project"
COLUMNS = (
    *("BilledCost", "EffectiveCost", "ListCost", "ContractedCost", "BillingCurrency"),
    *("BillingAccountId", "BillingAccountName", "BillingPeriodStart", "BillingPeriodEnd"),
    *("ChargePeriodStart", "ChargePeriodEnd", "ChargeCategory", "ChargeClass", "ChargeFrequency"),
    *("ChargeDescription", "PricingQuantity", "PricingUnit", "ConsumedQuantity", "ConsumedUnit"),
    *("InvoiceIssuerName", "ProviderName", "PublisherName"),
    *("ServiceCategory", "ServiceSubcategory", "ServiceName", "Tags"),
    *("x_Team", "x_Developer", "x_Project", "x_Model", "x_Payer", "x_Requests"),
    *("x_CacheHitTokens", "x_OutputTokens", "x_EstimatedRequests", "x_UnpricedRequests"),
)


def charge(
    row: Mapping[str, Any], providers: Mapping[str, str], zone: tzinfo | None
) -> dict[str, Any]:
    """From a row of the report by `BY`. `providers` has the provider of each upstream."""
    day, upstream = date.fromisoformat(row["day"]), row["upstream"]
    provider = providers.get(upstream, upstream)
    # A developer's own key is another account at the provider, with an invoice of its own.
    account = f"{upstream}/{row['developer']}" if row["payer"] == "own" else upstream
    month_end = periods.last_day("monthly", day)
    values = (
        *(*[row["cost_usd"]] * 4, "USD"),
        *(account, account, *map(_instant, periods.span("monthly", month_end, zone))),
        *(*map(_instant, periods.span("daily", day, zone)), "Usage", None, "Usage-Based"),
        *(f"Use of {row['model'] or 'a model'}", *(tokens_of(row), "Tokens") * 2),
        *[provider] * 3,
        *("AI and Machine Learning", "Generative AI", f"{provider} API"),
        {name: row[name] for name in ("team", "developer", "project") if row[name]} or None,
        *(row[name] or None for name in ("team", "developer", "project", "model", "payer")),
        *(row[name] for name in ("requests", "cache_hit_tokens", "output_tokens")),
        *(row["estimated_requests"], row["unpriced_requests"]),
    )
    return dict(zip(COLUMNS, values, strict=True))


def tokens_of(row: Mapping[str, Any]) -> int:
    kinds = "cache_hit", "cache_miss", "cache_write", "cache_unknown", "output", "keepalive"
    return sum(row[f"{kind}_tokens"] for kind in kinds)


def _instant(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%SZ}"
