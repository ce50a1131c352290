from django.tasks import task


@task(backend="immediate")
def elsewhere():
    return "found"
