"""The model that owns the dashboard's permissions. Django also sends post_migrate only to an app with this module."""

from typing import Any

from django.db import models


class _NoRows(models.Manager):
    """Answers without a query, since `dumpdata` reads even a model that has no table."""

    def get_queryset(self) -> Any:
        return super().get_queryset().none()


class Dashboard(models.Model):
    """Gives the permissions `treadle.view_dashboard` and `treadle.change_dashboard`. It has no table."""

    id = models.IntegerField(primary_key=True)
    objects = _NoRows()

    class Meta:
        managed = False
        base_manager_name = "objects"
        default_permissions = ("view", "change")
        verbose_name_plural = "dashboard"
